"""Recognises passwords, tokens and API keys, and keeps them out of text that is shown or stored."""

import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "<secret, not stored>"
# A shorter value is hidden where it stands in the config, but is not searched for in other text,
# where it would match by chance.
MIN_SEARCHED_LENGTH = 6

_SECRET_WORDS = (
    *("password", "passwd", "pwd", "pass", "passphrase", "secret", "secrets", "credential"),
    *("credentials", "auth", "authorization", "bearer", "cookie", "apikey", "apitoken"),
    *("authtoken", "accesstoken", "accesskey", "secretkey", "jwt", "sig", "signature"),
)
# These make `key` a secret's name, as in `api_key`. In `answer_key` it names a column.
_SECRET_KEY_KINDS = ("api", "access", "secret", "private", "auth", "license", "subscription", "app")
# These make `key` the name of a column, whatever its value looks like.
_COLUMN_KEY_KINDS = (
    *("answer", "label", "score", "column", "prompt", "question", "reward", "target", "truth"),
    *("solution", "input", "output", "text", "image", "response"),
)
# A name that ends so says where a secret is, as `api_key_env` does.
_POINTER_WORDS = ("env", "var", "variable", "name", "file", "path", "header", "id", "url")
_SECRET_INSIDE_NAME = re.compile(r"\b(api ?key|access key|secret|password|token)\b")
# These make `token` one of the model's, as in `eos_token`.
_MODEL_TOKEN_KINDS = (
    *("eos", "bos", "pad", "unk", "sep", "cls", "mask", "eot", "special", "start", "end", "stop"),
    *("image", "video", "think", "answer", "per", "max", "first", "last", "yes", "no", "step"),
    *("split", "action", "good", "bad", "positive", "negative", "true", "false", "tool"),
)
_NO_SECRETS = ("", "none", "null", "true", "false", "empty", HIDDEN)

_VALUE = r"""(?:(?:Bearer|Basic|Token)\s+)?(?P<secret>(?<=")[^"]+|(?<=')[^']+|[^\s"'&,;}\]]+)"""
_IN_ANY_TEXT = (
    re.compile(r"""://[^\s/:@"']*:(?!\d+[/?#])(?P<secret>[^\s"']{1,512})@"""),
    re.compile(r"""https?://(?P<secret>[^\s/:@"']+):?@"""),
    re.compile(r"https?://(?P<secret>[\w-]{20,}):[^\s/@]*@"),  # a token in place of the user
    re.compile(
        r"(?:hooks\.slack\.com/services|discord(?:app)?\.com/api/webhooks)/(?P<secret>[\w/-]+)"
    ),
    re.compile(r"""[?&](?P<name>[\w-]{1,64})=(?P<secret>[^\s"'&#]+)"""),
    re.compile(r"(?<![\w/-])(?P<secret>sk-[\w-]{20,}|(?:hf|gh[opsu])_[A-Za-z0-9]{30,})"),
)
_IN_SETTINGS = (
    re.compile(rf"""(?<![\w-])(?=(?P<name>[\w-]{{1,64}})["']?\s*[=:]\s*["']?{_VALUE})"""),
    re.compile(rf"""(?<![\w-])(?=--?(?P<name>\w[\w-]{{0,63}})\s+["']?(?!-){_VALUE})"""),
    re.compile(r"""\bBearer\s+(?P<secret>[^\s"']+)"""),
)
_VARIABLE = re.compile(r"\$\{[^{}]*\}|(?<![\w$])\$[A-Z_][A-Z0-9_]*\b")
_BLANK = "\0"

# The secrets that this process has met in a config, each with the text to show in its place.
_known: dict[str, str] = {}


def is_secret(name: str, value: Any) -> bool:
    """Tell whether a setting's name says that its value is a password, a token or an API key."""
    if value is None or isinstance(value, bool) or str(value).lower() in _NO_SECRETS:
        return False
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or words[0] in ("no", "use"):
        return False
    last = words[-1]
    kind = words[-2] if len(words) > 1 else ""
    if last in ("pass", "sig", "signature"):  # these are everyday words too
        return _looks_random(value)
    if last in _SECRET_WORDS:
        return True
    if last in ("key", "keys"):
        may_be_secret = kind not in _COLUMN_KEY_KINDS and _looks_random(value)
        return kind in _SECRET_KEY_KINDS or may_be_secret
    if last == "token" and kind not in _MODEL_TOKEN_KINDS:
        return isinstance(value, str) and re.match(r"(Bearer )?\w\S*$", value) is not None
    if last == "token" or last in _POINTER_WORDS:
        return False
    has_secret_word = _SECRET_INSIDE_NAME.search(" ".join(words))  # as in `api_key_judge`
    return bool(has_secret_word) and _looks_random(value) and not value.replace(".", "").isdigit()


def _looks_random(value: Any) -> bool:
    """Tell a credential such as `k-41f09a7c` from a word, or a name such as `reference_answer`."""
    if not isinstance(value, str) or not re.fullmatch(r"[\w+/=~.-]{8,}", value):
        return False
    return not re.fullmatch(r"[A-Z]?[a-z_.]+\d?", value)


def _spans(text: str, is_prose: bool) -> Iterator[tuple[int, int]]:
    # A reference to a variable is no secret, and its colon must not be taken for a URL's.
    searched = _VARIABLE.sub(lambda match: _BLANK * len(match[0]), text)
    searched = searched.replace(HIDDEN, _BLANK * len(HIDDEN))
    for pattern in _IN_ANY_TEXT if is_prose else _IN_ANY_TEXT + _IN_SETTINGS:
        for match in pattern.finditer(searched):
            name = match.groupdict().get("name")
            if _BLANK not in match["secret"] and (not name or is_secret(name, match["secret"])):
                yield match.span("secret")


def secrets_in(text: str, is_prose: bool = False) -> list[str]:
    """Return the passwords and tokens in a URL, a command line or a header.

    Args:
        is_prose: the text is a prompt or a message, in which "password: x" may be ordinary words.
            Then only URLs and the well-known shapes of API keys count.
    """
    return [text[start:end] for start, end in _spans(text, is_prose)]


def masked(text: str, is_prose: bool = False) -> str:
    """Return the text with a placeholder for each secret that `secrets_in` finds in it."""
    parts = []
    done = 0
    for start, end in sorted(_spans(text, is_prose)):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(parts) + text[done:]


def remember_secret(secret: str, shown: str = HIDDEN) -> None:
    """Have `hide_secrets` replace a secret with `shown` from now on, in this process."""
    if len(secret) >= MIN_SEARCHED_LENGTH:
        _known.setdefault(secret, shown)


def hide_secrets(text: str) -> str:
    """Return a message without the secrets of any config that this process has loaded."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, _known[secret])
    return masked(text, is_prose=True)
