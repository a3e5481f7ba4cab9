"""Random replies, each with what a reader must see of it and what its Copy buttons must give."""

from dataclasses import dataclass, field

# Text that looks like markup and is none.
LITERALS = [
    *[
        "5~10 or 20~30",
        "5~~10 or 20~~30",
        "~/a and ~/b",
        "2*3*4",
        "x**2 + y**2",
        "(a+b)*(c+d)*(e)",
        "a * b * c",
    ],
    *[
        "*.py,*.js",
        "src/*/test/*",
        "**/tests/**",
        "f(*args, **kwargs) is x*y",
        "__init__.py",
        "snake_case_name",
    ],
    *["$HOME/bin:$PATH", "${a}/${b}", "$(pwd)/$(date)", "US$5 or US$ 7", "$5 and $6", "$5-$10"],
    *["$ (cheap), $$ (mid), $$$ (high)", "dollars ($) or pesos ($)", "5$ or 6$", "[1]: Wikipedia"],
    *["[a]: https://example.com/a%20b", "f[0](x)", "handlers[name]()", "![a](b.png)", "[^1]", "<b>x</b>"],
    *[
        "<std::vector>",
        "&lt; &amp; &#65;",
        r"C:\dir\*.txt",
        r"\\host\share",
        r"\d+\.\d+",
        ">=5",
        ">>> x",
        "C#",
    ],
    *["Tromsø", "雪が降る", "שבעה", "🕯️", "plain words"],
]
# Real markup, and what is left of it.
MARKUP = [
    *[(f"{mark}word{mark}", "word") for mark in ["*", "**", "***", "_", "~~", "`"]],
    *[(f"`{code}`", code) for code in ["a || b", "$x$", "*a*", r"\[", "<br>"]],
    *[(f"${tex}$", tex) for tex in ["x_1^2", "|x|", r"\|v\|", "a*b*c", "P(a | b)"]],
    *[
        (r"\(a_i + b_i\)", "a_i + b_i"),
        ("$n$th", "nth"),
        ("H$_2$O", "H_2O"),
        (r"$\nosuch{x}$", r"$\nosuch{x}$"),
    ],
    *[("**/help**", "/help"), ("**A**pple", "Apple"), ("中**文**字", "中文字"), (r"\*a\*", "*a*")],
    ("[site](https://example.com)", "site"),
]
WHOLE_LINES = ["1945.", "86400.", "007.", "123456789)", "+", "-", "*", "#", ">", "a\n=\nb", "make \\\nall"]
CODE_LINES = [
    "all:",
    "\tcc -o a a.c",
    "\t\tdeep",
    "    four",
    " \tmixed",
    "end  ",
    "",
    "- a",
    "> b",
    "$$",
    "&lt;é\r",
]
FORMULA_LINES = ["+ b", "- c", "=", "* d", "> 0", "1. 5", "-", "|x|"]


@dataclass
class Piece:
    source: str
    shown: str  # white space apart; a formula counts as its TeX
    codes: list[str] = field(default_factory=list)


def joined(pieces, separator):
    source = separator.join(piece.source for piece in pieces)
    return Piece(source, "".join(piece.shown for piece in pieces), [c for p in pieces for c in p.codes])


def line(rng):
    def word():
        source, shown = rng.choice(MARKUP) if rng.random() < 0.4 else [rng.choice(LITERALS)] * 2
        return Piece(source, shown)

    return joined([word() for _ in range(rng.randint(1, 3))], " ")


def paragraph(rng):
    return joined([line(rng) for _ in range(rng.randint(1, 2))], "\n")


def whole_line(rng):
    return Piece(*[rng.choice(WHOLE_LINES)] * 2)


def heading(rng):
    text = line(rng)
    return Piece(rng.choice(["## {}", "{}\n==="]).format(text.source), text.shown)


def fence(rng):
    mark, info = rng.choice(["```", "````", "~~~"]), rng.choice(["", "make", "python title=a.py"])
    code = "\n".join([*rng.choices(CODE_LINES, k=rng.randint(1, 4)), "last"])
    return Piece(f"{mark}{info}\n{code}\n{mark}", info + code, [code])


def formula(rng):
    opener, closer = rng.choice([("$$", "$$"), (r"\[", r"\]")])
    tex = "\n".join(["a^2", *rng.choices(FORMULA_LINES, k=rng.randint(1, 3))])
    lead = rng.choice(["", "So:\n", "So: "])
    return Piece(f"{lead}{opener}\n{tex}\n{closer}", lead + tex)


def table(rng):
    columns = rng.randint(2, 3)
    lengths = [columns, *(columns + rng.choice([0, 0, 1]) for _ in range(rng.randint(1, 2)))]
    rows = [joined([line(rng) for _ in range(length)], " | ") for length in lengths]
    rows.insert(1, Piece(" | ".join(["---"] * columns), ""))
    return joined([Piece(f"| {row.source} |", row.shown) for row in rows], "\n")


def inside(piece, marker, margin, shown):
    return Piece(marker + piece.source.replace("\n", f"\n{margin}"), shown + piece.shown, piece.codes)


def items(rng, depth):
    numbered = rng.random() < 0.5

    def item():
        marker = f"{rng.choice([1, 1, 2, 10, 1945])}. " if numbered else "- "
        body = joined([Piece("Step", "Step"), block(rng, depth + 1)], "\n\n")
        return inside(body, marker, " " * len(marker), marker if numbered else "")

    return joined([item() for _ in range(rng.randint(1, 3))], "\n")


def block(rng, depth=0):
    if depth < 2 and (draw := rng.random()) < 0.3:
        if draw < 0.2:
            return items(rng, depth)
        return inside(joined([Piece("Said", "Said"), block(rng, depth + 1)], "\n\n"), "> ", "> ", "")
    return rng.choice([paragraph, paragraph, whole_line, heading, fence, formula, table])(rng)


def reply(rng):
    return joined([block(rng) for _ in range(rng.randint(1, 3))], "\n\n")
