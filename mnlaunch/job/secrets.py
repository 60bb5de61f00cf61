"""Recognises secrets, so that none reaches a generated file, a report or a command line."""

import re

_NAME = re.compile(r"(^|[_-])(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE|SECRET)[_-]?KEY)$", re.I)
_TOKENIZER_OPTION = re.compile(r"(^|_)(eos|bos|pad|unk|sep|cls|mask|special|start|end|stop|image)_token$", re.I)
_VALUE = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}|\bgh[pousr]_\w{30,}|(?<=://)[^/\s:@]{1,200}:[^/\s@]+(?=@)")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name)) and not _TOKENIZER_OPTION.search(name)


def holds_secret(text: str) -> bool:
    return bool(_VALUE.search(text))


def redact(text: str) -> str:
    return _VALUE.sub("***", text)
