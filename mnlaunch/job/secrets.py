"""Recognises secrets, so that none reaches a generated file, a report or a command line."""

import re

_WORDS = "TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)[_-]?KEY"
_NAME = re.compile(rf"((?i:(^|[_-])({_WORDS}))|_KEY)(_?\d+)?$")
# A variable set inside a line of shell, unless its value comes from another variable or a command.
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]{0,80})=["']?[^\s,"'$`*][^\s,"']*""")
_TOKENIZER_OPTION = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|special|start|end|stop|image)_token$", re.I)
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}|\bgh[pousr]_\w{30,}|(?<=://)[^/\s:@]{1,200}:[^/\s@]+(?=@)")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name)) and not _TOKENIZER_OPTION.search(name)


def holds_secret(text: str) -> bool:
    return redact(text) != text


def redact(text: str) -> str:
    text = _VALUE.sub("***", text)
    return _ASSIGNMENT.sub(lambda match: f"{match[1]}=***" if is_secret_name(match[1]) else match[0], text)
