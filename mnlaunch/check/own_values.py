"""Tells the shell commands whose output each node or process has its own of: a name, an address, a random number."""

import re

_PROGRAM = r"(?:^|[|;&(`\s])(?:[\w./]*/)?"  # what stands before a command's name
# Commands that ask one particular machine, or that are seeded, give every node the same answer.
_ALIKE_EVERYWHERE = re.compile(
    rf"{_PROGRAM}(ssh|srun|pdsh|kubectl|scontrol|sinfo|squeue|tee|flock)\s|seed|--random-source|Random\([^)]|srand\([^)]"
    r"|\|\||(?<![\d&])>(?!&|\s*/dev/null)"
)
_DRAWS = re.compile(
    rf"""{_PROGRAM}(shuf|uuidgen|mktemp|mcookie|ss|netstat|jot\s+-r|openssl\s+rand|sort\s+-R)(?![\w.-])
    | /dev/u?random | /proc/sys/kernel/random/uuid | \bsrand\(\)
    | {_PROGRAM}date\s[^|]*%\d*[sSNT]
    | {_PROGRAM}(python[\d.]*|perl)\s.*(
        \.bind\(\s*\([^()]*,\s*0\s*\)\s*\) | \b(randint|randrange|randbelow|uuid4|getpid|time_ns|pick_unused_port)\(
        | \b(random\.(random|choice)|time\.time|(get|find)_(free|open|available)_port|rand)\(
    )""",
    re.VERBOSE | re.DOTALL,
)
_OWN_HOST = re.compile(
    r"""([\w./]*/)?(
        hostname(\s+(-[fsiIaA]|--(fqdn|long|short|ip-address|all-ip-addresses)))* | uname\s+(-n|--nodename)
        | cat\s+/(etc|proc/sys/kernel)/hostname | ifconfig\b[^|]* | ip\s+(-\w+\s+)*(a|addr|address)\b[^|]*
        | python[\d.]*\s+-c\s.*\b(gethostname|getfqdn|platform\.node)\(\)[)'"\s]*
    )(\s*2>\s*/dev/null)?\s*""",
    re.VERBOSE | re.DOTALL,
)
# Filters that pick a name or an address out of the output. Another, such as `sed`, may turn it into node 0's.
_PICKS = re.compile(
    r"""\s*(head|tail|grep|xargs|tr\s+-d)\b.* | \s*awk\s+(-F\s*\S+\s+)?['"][^{}]*\{\s*print\s+\\?\$\w+\s*;?\s*\}['"]\s*
    | \s*cut\s+-d\s*(['"][ /:]['"]|/)\s+-f\s*\d\s* | \s*cut\s+-d\s*['"]?\.['"]?\s+-f\s*1\s*""",
    re.VERBOSE,
)
# Commands that turn their argument into a number or an address, and keep different arguments apart.
_PASSES_ON = re.compile(r"(expr|echo|getent|nslookup|dig|host)\s")
_LONGEST = 2000  # characters of a command that is looked at


def gives_own_value(command: str, has_own_argument: bool) -> bool:
    """Whether two nodes that run a command get different outputs. False where that is not certain.

    Args:
        command: The inside of a `$(...)`.
        has_own_argument: Whether one of its words differs between nodes, as $HOSTNAME and $RANDOM do.
    """
    command = command.strip()
    if len(command) > _LONGEST or _ALIKE_EVERYWHERE.search(command):
        return False
    if _DRAWS.search(command):
        return True
    first, *filters = command.split("|")
    if not all(map(_PICKS.fullmatch, filters)):
        return False
    return bool(_OWN_HOST.fullmatch(first) or (has_own_argument and _PASSES_ON.match(first)))
