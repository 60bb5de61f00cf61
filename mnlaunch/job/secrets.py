"""Recognises secrets, so that none reaches a generated file, a report or a command line.

A secret is known by its shape (`hf_...`), by its name (`WANDB_API_KEY`), or by the command that takes it (`wandb
login`). A variable, a path or a placeholder in its place only refers to one, and may stay.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from mnlaunch.findings import Finding

# The words that make a `..._key` or a `..._token` a secret.
_OWNERS = (
    "api|access|private|secret|auth|account|app|client|license|subscription|session|encryption|refresh|bearer|login"
    "|hf|hub|huggingface|wandb|comet|neptune|swanlab|mlflow|clearml|openai|anthropic|azure|aws|ngc|github"
)
_SECRET_NAME = re.compile(
    rf"pass(word|wd|phrase)$|(^|_)(secret|credentials?|authorization|({_OWNERS})_?(keys?|token))$|^token$"
)
_SECRET_VARIABLE = re.compile(r"[A-Z0-9_]*(_(KEY|TOKEN|PASS|PWD|PAT)|SSHPASS)(_?\d+)?")
_SUSPECT = re.compile("token|secret|pass|pwd|pat|credential|auth|key|sig|hook", re.IGNORECASE)  # a quick first test
# The tokens of a vocabulary, and the keys of a data set's rows.
_HARMLESS_NAME = re.compile(
    r"(^|_)((eos|bos|eot|eod|pad|unk|sep|cls|mask|special|start|end|stop|image|video|audio|placeholder|prefix|suffix"
    r"|middle|think|response|per)_token|(text|input|output|label|target|prompt|json|data|column|cache|sort|public)_key)$"
)

# Secrets that are known by their shape: services' tokens, JWTs and private keys.
_SHAPE = re.compile(
    r"""\b(hf|api_org|gh[pousr])_[A-Za-z0-9]{30,} | \b(github_pat_|wandb_v1_|nvapi-|glpat-|xox[abprs]-)[\w-]{20,}
    | \b(AKIA|ASIA)[A-Z0-9]{16}\b | \bAIza[\w-]{35} | \bdapi[0-9a-f]{32} | (?<![\w-])eyJ[\w-]{10,}+\.eyJ[\w-]++\.[\w-]+
    | -----BEGIN[ A-Z]{0,20}\ PRIVATE\ KEY-----[^-]*+
    | \b(?P<if_random>sk-((proj|ant|or|svcacct|admin|lf|None)-[\w-]{20,}|[A-Za-z0-9]{20,}))""",
    re.VERBOSE | re.ASCII,
)
_LITERAL = r"(?![$`*{<]|\\\$)"  # what follows is no variable or placeholder
# Addresses with a `secret` part. A password may hold / and @, but digits and a / are a port and a path.
_ADDRESSES = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        rf"://(?P<secret>[^/\s:@\[]{{0,200}}+:{_LITERAL}(?!\d{{1,5}}/)[^\s,\"']{{1,300}}?)@(?!sha256:|[^\s/@]*@)",
        rf"://(?P<secret>[^/\s:]{{0,200}}+:{_LITERAL}[^/\s@]{{1,2000}}+)@(?!sha256:)",  # the user may hold @ too
        # Any password, where only the text after the @ looks like a host.
        rf"://(?P<secret>[\w%-]{{1,200}}+:{_LITERAL}[^\s@\"']{{1,300}}+)@(?:[\w-]{{1,63}}+\.){{1,9}}[a-z]{{2,24}}[:/]",
        r"://(?P<secret>(?=[A-Za-z]*\d)[A-Za-z0-9]{24,200}+)@",  # a token in the user's place
        # With no scheme, it takes a port or a proxy's setting to tell one from `--signal=B:USR1@60`.
        rf"(?<![\w/@:.%\\-])(?P<secret>[\w.%\\-]{{1,200}}+:(?!/){_LITERAL}[^\s,\"']{{1,500}})@(?!sha256:)[\w.-]+:\d+\b",
        rf"(?i:proxy)[\"']?[=: ]+[\"']?(?:\w+://)?+(?P<secret>[\w.%@\\-]{{1,200}}+:{_LITERAL}[^\s\"']{{1,500}})@",
    )
]
# Whoever has a webhook's URL can post to it. It is known by its service, or by a word in it and a generated part.
_URL = re.compile(r"(?:https?://|(?=hooks\.|discord\.))(?P<host>[^/\s\"']{1,300}+)/(?P<path>[^\s\"'<>]{1,2000}+)")
_WEBHOOK_SERVICE = re.compile(
    r"hooks\.(slack|zapier)\.com/|discord(app)?\.com/api/webhooks/|maker\.ifttt\.com/|hc-ping\.com/|telegram\.org/bot"
)
_WEBHOOK_WORD = re.compile(r"(?<![a-z])(web)?hook(s|b2)?(?![a-z])", re.IGNORECASE)
_CODE_HOSTS = ("github.com", "githubusercontent.com", "gitlab.com", "huggingface.co")  # their paths hold commits
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# NAME=, ${NAME:-, --name, "name": and so on, up to the value.
_NAMED = re.compile(
    r"""(?<![\w-])(?P<flag>--|(?:setenv|configure\ set)\ +)?(?P<name>[A-Za-z][\w-]{0,80}+)
    (?: \\?["']?(?:=(?!=)|:[-=]) | \\?["']\]?\ ?[:=]\ * | (?P<colon>:\ +) | (?(flag)(?:[ \t]|\\\n)+|(?!)) )""",
    re.VERBOSE | re.ASCII,
)
_BLANK = r"(?:[ \t]|\\\n)+"  # between a command's words, which may be on continued lines
_ARGUMENTS = r"(?:[^;&|\n]|(?<=\\)\n){0,300}?"  # some more of the same command
# Commands and headers, up to the secret that they take.
_COMMANDS = [
    re.compile(pattern)
    for pattern in (
        rf"\b(?:wandb|swanlab){_BLANK}login(?:{_BLANK}(?:--host{_BLANK}\S+|-[\w=:/.-]+))*+{_BLANK}",
        rf"(?<![\w-])login(?=\s){_ARGUMENTS}\s-[pk](?:=|{_BLANK})?(?!\d{{1,5}}\s)",
        rf"\bsshpass{_BLANK}-p[ \t]*",
        rf"\bcurl\b{_ARGUMENTS}\s(?:-[uU]|--(?:proxy-)?user)[ =]?[\"']?[^\s:]{{0,200}}:",
        rf"\b(?:echo|printf)(?: -n| ['\"]?%s['\"]?)? +(?=[^|;&\n]{{1,2000}}+\|{_ARGUMENTS}\slogin\b)",
        rf"\slogin\b{_ARGUMENTS}<<< *",
        r"\blogin \S{1,200} password +",  # .netrc
        r"\bBearer +(?=[\w.~+/-]{16}|\$)",
    )
]
# The value that follows a name or a command, with or without quotes.
_VALUE = re.compile(
    r"""\\?(?P<quote>["'])?(?i:(?:Bearer|Basic|Token)\ +)?
    (?P<value>(?(quote)[^"'\n]{1,4000}|[^\s,;&|"')}<>\#-][^\s,;&|"')}<>]{0,4000}))""",
    re.VERBOSE,
)
# Values that are no secret under any name: variables, placeholders, switches, words of prose, and paths.
_REFERENCE = re.compile(
    r"""\\?[$`].* | .*\$[({].* | \*+ | \{.* | <.*> | \[.*\] | (os|args|self)\..* | \d{0,3}
    | true|false|yes|no|on|off|none|null|auto|to|or|and|is|for
    | (?!/[a-z0-9/+]{39}$)(~|\.{0,2})/.* | \S+\.(json|txt|pem|env|ya?ml)""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


def is_secret_name(name: str) -> bool:
    """Whether any value under this name is a secret."""
    words = _words(name)
    if _HARMLESS_NAME.search(words):
        return False
    return bool(_SECRET_NAME.search(words) or _SECRET_VARIABLE.fullmatch(name))


def is_secret(name: str, value: str) -> bool:
    """Whether a setting is a secret. The name may be a dotted path: in `wandb.key`, both parts count."""
    if _REFERENCE.fullmatch(value.strip()):
        return False
    if is_secret_name(name) or is_secret_name(name.rpartition(".")[2]):
        return True
    # Under a name that only may be a secret's, the value must look like one too.
    words = _words(name)
    if re.search(r"(web_?hooks?|(^|_)hook)(_urls?)?$", words):
        return bool(re.match(r"https?://[^/\s]+/(?![$*]).", value))
    if words.endswith("proxy"):
        return any(_secrets_in_addresses(f"proxy={value}"))
    if _HARMLESS_NAME.search(words) or not re.fullmatch(r"[\w+/=.:~%-]{8,}", value):
        return False
    if re.search(r"(key|(^|_)(sig|signature|auth))$", words):
        return bool(re.search("[A-Za-z0-9]{20}", value)) or _is_random(value)
    return words.endswith("_token")


def holds_secret(text: str) -> bool:
    """Whether `redact` would hide any of this text."""
    return redact(text) != text


def secret_variables(shell: str) -> set[str]:
    """The variables that these shell lines pass as secrets: `K`, in `wandb login $K`."""
    variables = set()
    for name, match in _candidates(shell):
        if name is not None and not is_secret_name(name):
            continue
        variable = re.fullmatch(r"\$\{?(\w+)\}?", match["value"])
        if variable:
            variables.add(variable[1])
    return variables


def redact(text: str) -> str:
    """The text with `***` in place of each secret."""
    spans = []
    for match in _SHAPE.finditer(text):
        if not match["if_random"] or _is_random(match[0]):
            spans.append(match.span())
    spans += _secrets_in_addresses(text)
    variables = secret_variables(text) if "$" in text else ()
    spans += _secret_values(text, variables)

    pieces = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:  # else it overlaps the one before
            pieces += [text[done:start], "***"]
        done = max(done, end)
    pieces.append(text[done:])
    return "".join(pieces)


def redacted(finding: Finding) -> Finding:
    """The finding with the secrets in its message and its fix hidden."""
    return replace(finding, message=redact(finding.message), fix=redact(finding.fix))


def _secrets_in_addresses(text: str) -> Iterator[tuple[int, int]]:
    """The spans of the passwords in addresses, and of webhooks' paths."""
    if "@" in text:
        for pattern in _ADDRESSES:
            for address in pattern.finditer(text):
                yield address.span("secret")
    for url in _URL.finditer(text):
        if _is_webhook(url["host"], url["path"]):
            yield url.span("path")


def _is_webhook(host: str, path: str) -> bool:
    """Whether this URL's path is a webhook's secret, and not a variable or a placeholder for one."""
    if "$" in path or path.startswith("*") or host.endswith(_CODE_HOSTS):
        return False
    if _WEBHOOK_SERVICE.search(f"{host}/{path}"):
        return True
    is_generated = _is_random(path) or _UUID.search(path) or re.search(r"\w{20}", path)
    return bool(is_generated and _WEBHOOK_WORD.search(f"{host}/{path}"))


def _secret_values(text: str, variables: Collection[str]) -> Iterator[tuple[int, int]]:
    """The spans of the values that their name, their command or one of the secret `variables` makes a secret."""
    for name, match in _candidates(text, variables):
        if name is None or name in variables:
            name = "secret"
        if is_secret(name, match["value"]):
            yield match.span("value")


def _candidates(text: str, variables: Collection[str] = ()) -> Iterator[tuple[str | None, re.Match[str]]]:
    """Each value that may be a secret, with its name, or with None where a command makes it one."""
    for named in _NAMED.finditer(text):
        name = named["name"]
        if name not in variables and not _SUSPECT.search(name):
            continue
        # In prose, a plain word before a colon is no setting: `Invalid token: expected a number`.
        if named["colon"] and name.isalpha() and name.lower() != "authorization":
            continue
        if value := _VALUE.match(text, named.end()):
            yield name, value
    for pattern in _COMMANDS:
        for command in pattern.finditer(text):
            if value := _VALUE.match(text, command.end()):
                yield None, value


def _words(name: str) -> str:
    """A name in snake case, without a number at its end: `apiKey`, `x-api-key` and `API_KEY_2` all end in api_key."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name[-200:]).lower()
    return snake.rstrip("0123456789").rstrip("_")


def _is_random(text: str) -> bool:
    """Whether it looks generated: it has a run of characters that is very long, hexadecimal, or spells no words."""
    for run in re.findall(r"[A-Za-z0-9]{12,}", text):
        syllables = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)
        is_hex = re.fullmatch(r"[0-9a-f]+", run) and not run.isdigit()
        if len(run) >= 32 or is_hex or len(run) < 2.5 * len(syllables):
            return True
    return False
