"""llama.cpp's `samplers`, which its clients send with every request. The order here is fixed."""

from candelabra.api.common.table import refuse

# llama.cpp has a letter for each sampler, and takes its name with or without the separators.
LETTERS = {
    "penalties": "e",
    "topk": "k",
    "topp": "p",
    "nucleus": "p",
    "minp": "m",
    "temperature": "t",
    "temp": "t",
    "infill": "i",
}
OWN_ORDER = "etkpm"
USUAL_ORDER = "ekpmt"  # llama.cpp's default, so it asks for no more than a request without the field


def check_sampler_order(samplers: str | list[str], is_penalised: bool) -> None:
    """The place of a sampler that we lack does not matter: the field that would turn it on is refused."""
    if isinstance(samplers, list):
        names = (name.lower().replace("_", "").replace("-", "") for name in samplers)
        samplers = "".join(LETTERS.get(name, "") for name in names)
    matter = set(LETTERS.values()) - (set() if is_penalised else {LETTERS["penalties"]})
    given, *taken = (list(filter(matter.__contains__, order)) for order in (samplers, OWN_ORDER, USUAL_ORDER))
    if given not in taken:
        refuse("samplers", "in this order: they run as penalties, temperature, top_k, top_p, min_p")
