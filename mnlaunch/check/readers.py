"""Which parser reads a DeepSpeed config, and so what in it is a fault."""

import re
from collections.abc import Iterator
from dataclasses import replace

from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import Source
from mnlaunch.findings import Finding
from mnlaunch.validation.known_keys import key_problems

_CONVERTED = ("zero_optimization", "bf16", "fp16")  # sections in which DeepSpeed itself reads "3" as 3


def reader_findings(source: Source, setups: list[LaunchSetup]) -> Iterator[Finding]:
    """accelerate and transformers use json.load. DeepSpeed, when it is given the path itself, uses the laxer hjson."""
    readers = {setup.deepspeed_reader for setup in setups if setup.deepspeed is source} or {None}
    if None in readers and re.search(r"""["']auto["']""", source.text):  # only they fill these in
        readers = readers - {None} | {"json"}
    for problem in key_problems(source.data):
        finding = source.setting(problem.path).finding(*problem[1:])
        is_plain = finding.code == "quoted-number" and re.search(r' is "(\d+|true|false)"', finding.message)
        is_converted = is_plain and problem.path[0] in _CONVERTED and readers == {"hjson"}
        yield replace(finding, severity="warning") if is_converted else finding
    if "json" in readers:
        yield from source.strict_findings
    elif None in readers:
        note = " DeepSpeed itself reads it, if your script hands it the path."
        for finding in source.strict_findings:
            yield replace(finding, message=finding.message + note, severity="warning")
    for finding in source.document.duplicates:
        note = " DeepSpeed rejects such a file; through accelerate or transformers the last one silently wins."
        yield replace(finding, message=finding.message + note, severity="error" if "hjson" in readers else "warning")
