"""The values of a string's `format`: those of JSON Schema, and those that pydantic, zod and OpenAPI add."""

# llguidance enforces these.
BUILT_IN = {
    *("date", "time", "date-time", "duration"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
# The rest of JSON Schema's. A `pattern` beside one of these is a further demand. Beside a format that the
# standard lacks, it is that format's definition: zod writes them so.
STANDARD = {
    *("idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
}
# These tell what a string is for, and allow any.
ANY_TEXT = {"binary", "password", "path", "file-path", "directory-path"}

HEX = "[0-9a-fA-F]"
BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
URL_SAFE = "[A-Za-z0-9_-]"
BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"


def uuid(version: str, variant: str = "[89abAB]") -> str:
    return f"^{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}$"


PATTERNS = {
    "base64": BASE64,
    "byte": BASE64,
    "base64url": f"^({URL_SAFE}{{4}})*({URL_SAFE}{{2}}(==)?|{URL_SAFE}{{3}}=?)?$",
    "fraction": r"^-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?$",
    "ipv4interface": rf"^({BYTE}\.){{3}}{BYTE}(/(3[0-2]|[12]?[0-9]))?$",
    "uuid": uuid(HEX, HEX),  # for an object's keys, where llguidance has no formats
} | {f"uuid{version}": uuid(str(version)) for version in range(1, 9)}
CHOICES = {"ipvanyaddress": ("ipv4", "ipv6")}

# zod 4 begins its patterns for these formats so. The lookarounds demand nothing that the format does not.
IMPLIED_STARTS = {
    "email": r"^(?!\.)(?!.*\.\.)",
    "duration": r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
}
