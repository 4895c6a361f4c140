"""Recognise secrets by their names and their forms, and replace them in a text by `***`."""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These match a name's letters, in lower case and without what stands between them.
_ALWAYS = re.compile(
    "pass(word|wd|phrase|code|key)|secret(?!ar|ion)|credential|authori[sz]ation|cookie|apikey"
    "|conn(ection)?str(?!en|id|uc)"
)
_OWNERS = (
    "api|access|auth|account|admin|app|bearer|bot|client|deploy|encryption|license|master|private|refresh|sas"
    "|security|service|session|shared|signing|ssh|storage|subscription|anthropic|aws|azure|comet|gcp|gcs|gh"
    "|github|gitlab|google|hf|hub|huggingface|mlflow|neptune|openai|slack|wandb"
)
_OWNED = re.compile(rf"({_OWNERS})(token(?!i[sz])|key(s|id)?$)|token({_OWNERS}|value$|str$|string$)")
_OF_A_VOCABULARY = re.compile(
    "(pad|padding|[bes]os|eo[dt]|unk|unknown|sep|cls|class|mask|special|start|end|stop|first|last|next|blank"
    "|image|video|audio|placeholder|initializer|delimiter|prefix|suffix|per|max|min)token$"
)
# These are whole words.
_FOR_TEXTS = {"auth", "bearer", "creds", "jwt", "pat", "pw", "pwd", "sas", "sig", "signature", "webhook"}
_ABOUT_ONE = {"file", "path", "dir", "name", "len", "length", "type", "method", "ids", "col", "column"}

_MARKUP = re.compile(r"(?s)\s*[<\[].*[>\]]\s*")
_NO_FIELDS_NAME = re.compile(r"(?=.*[0-9])([A-Za-z0-9+=]{16,}|[\w+=]{32,})|\w+(-\w*)+=*")

_IN_TEXT = [
    re.compile(pattern)
    for pattern in (
        # Services take a token in a user's place, too.
        r"(?i)\bhttps?://?([^\s/@:]+(?::(?![0-9]+/)[^\s]{0,999})?)@",
        r"[A-Za-z0-9]://?[^\s/:]{0,256}:(?![0-9]+/)([^\s]{1,999})@",
        r"(?<![^\s'\"=])[\w.-]+:(?!/)([^\s/]{1,999})@(?!sha256:)",
        r"(?i)[?&](?:key|code|pass)=([^&\s'\"]+)",
        r"(?:hooks\.slack\.com/services|/api/webhooks)/([^\s'\"]+)",
        r"(?<![\w-])(?:-u|--user)[ =]['\"]?[^\s:'\"]{1,256}:([^\s'\"]+)",
        r"\bBearer +([\w.~+/=-]{6,})",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:END [A-Z ]*PRIVATE KEY[A-Z ]*-----|$))",
        r"(?<![\w-])((?:hf_|gh[oprsu]_)[A-Za-z0-9]{30,}|(?:sk-|github_pat_|glpat-|xox[abp]-|AIza)[\w-]{20,}"
        r"|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
    )
]
_NAMED = re.compile(r"""(?<![\w.-])(?<!//)(?:(--[\w.-]+) +(?!-)|([\w.-]+)\\?['"]? *(?:=>?|:(?!//)) *)""")
_IN_A_QUERY = re.compile(r"""([^&\s'"]*)""")
_BEGINNING = re.compile(r"""(?:b?['"])?([^'"]?[^\s'",;&)}]{0,99})""")
_VALUE = re.compile(
    r"""(?sx)
    b?'((?:[^'\\]|\\.)*)' | b?"((?:[^"\\]|\\.)*)"
    | ([\w.]*[(\[{<].*)                                           # nothing tells where it ends
    | (.*?)(?=[)}>]*(?:$|\n|[ ]--|[,;& ][ ]?['"]?[\w.-]+['"]?[=:]))  # up to the next name
    """
)
_CONSTANTS = {"None": None, "null": None, "True": True, "true": True, "False": False, "false": False}


def is_secret(name: str, value: Any) -> bool:
    """Whether a value of that name is a secret. A tokenizer's tokens and a dict's keys are none."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or words[-1] in _ABOUT_ONE or value in (None, "") or isinstance(value, bool):
        return False
    letters, is_number = "".join(words), isinstance(value, int | float)
    if _ALWAYS.search(letters) or letters in ("token", "pass"):
        return True
    if _OF_A_VOCABULARY.search(letters) or is_number:
        return is_number and (words[-1] == "pwd" or (words[-1] == "token" and bool(_OWNED.search(letters))))
    if _OWNED.search(letters) or (words[-1] in _FOR_TEXTS and not isinstance(value, dict)):
        return True
    if not isinstance(value, str):
        return False
    if letters.endswith("token") or words[-1] == "pass":
        return not _MARKUP.fullmatch(value)
    return not {"key", "token"}.isdisjoint(words) and _NO_FIELDS_NAME.fullmatch(value) is not None


def is_secret_within(outer: str, name: str, value: Any) -> bool:
    """Whether a text is one by its name and that of its dict together, as in `{"tokens": {"hf": ...}}`."""
    outer, name = outer.lower(), name.lower()
    joined = outer + name, name + outer.removesuffix("s")
    return isinstance(value, str) and bool(value) and any(map(_OWNED.fullmatch, joined))


def redact(text: str, note: Callable[[str], object] = len) -> str:
    """`text` without passwords in URLs, signatures, `token=...` and the like. `note` gets each secret."""

    def hidden(found: re.Match[str]) -> str:
        group = found.lastindex or 0
        note(found[group])
        return (
            found.string[found.start() : found.start(group)]
            + HIDDEN
            + found.string[found.end(group) : found.end()]
        )

    for pattern in _IN_TEXT:
        text = pattern.sub(hidden, text)
    pieces, done = [], 0
    for named in _NAMED.finditer(text):
        name = named[1] or named[2]
        if named.start() < done or not is_secret(name, "a-0"):
            continue
        begins = _BEGINNING.match(text, named.end())
        if begins is None or begins[1].startswith(f"{HIDDEN}@") or not is_secret(name, _typed(begins[1])):
            continue
        in_query = text[named.start() - 1 : named.start()] in ("?", "&")
        if found := (_IN_A_QUERY if in_query else _VALUE).match(text, named.end()):
            pieces += [text[done : named.end()], hidden(found)]
            done = found.end()
    return "".join([*pieces, text[done:]])


def _typed(text: str) -> Any:
    return 0 if re.fullmatch(r"-?[0-9.]+", text) else _CONSTANTS.get(text, text)
