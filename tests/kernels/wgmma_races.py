"""Finds writes to registers that one of Hopper's asynchronous matrix instructions may still be reading.

Triton can emit those where a loop computes the left operand of a product, and the result is then wrong only
now and then. This follows every path through the machine code.
"""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?\w+ )?([^;]+?) ?;|^(\.L_\w+):", re.MULTILINE)
PRODUCT = re.compile(r"\w+GMMA\S* R\d+, (?:R(\d+))?")
WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")
WRITE = re.compile(r"(\S+) (?:!?U?P\w+, )?R(\d+)\b")
MOST_GROUPS = 16


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def written(instruction):
    if not (match := WRITE.match(instruction)) or "GMMA" in instruction:
        return set()
    parts, first = match[1].split("."), int(match[2])
    is_wide = "64" in parts or "WIDE" in parts or parts[0] == "CS2R" or (parts[0], parts[-1]) == ("LDSM", "2")
    count = 4 if "128" in parts or (parts[0], parts[-1]) == ("LDSM", "4") else 1 + is_wide
    return set(range(first, first + count))


def find_races(assembly):
    lines = INSTRUCTION.findall(assembly)
    labels = {label: index for index, (_, _, label) in enumerate(lines) if label}
    # A state has the registers that each unfinished group reads. The last group is still open.
    races, seen, ahead = set(), set(), [(0, (frozenset(),))]
    while ahead:
        index, groups = state = ahead.pop()
        if state in seen or index == len(lines):
            continue
        seen.add(state)
        guard, instruction, _ = lines[index]
        if match := PRODUCT.match(instruction):
            own = range(int(match[1]), int(match[1]) + 4) if match[1] else ()
            groups = (*groups[:-1], groups[-1].union(own), *[frozenset()] * ("gsb0" in instruction))
            groups = groups[-MOST_GROUPS:]
        elif match := WAIT.match(instruction):
            groups = groups[-int(match[1], 16) - 1 :]
        elif written(instruction) & frozenset().union(*groups):
            races.add(instruction)
        target = re.search(r"^BRA\b.*\((\.L_\w+)\)", instruction)
        if target:
            ahead.append((labels[target[1]], groups))
        if guard or "," in instruction or not (target or instruction == "EXIT"):
            ahead.append((index + 1, groups))
    return races
