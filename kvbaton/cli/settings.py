"""Fills in the flags that a command line leaves out: from `KVBATON_<FLAG>`, or else from `--config`."""

import argparse
import difflib
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from kvbaton.cli.abbreviations import expand
from kvbaton.cli.config_file import Setting, read_config
from kvbaton.cli.shared_config import cluster_settings, own_settings
from kvbaton.cli.spelling import respell, with_keys
from kvbaton.cli.vllm_flags import find_lacking
from kvbaton.core.config import API_KEY_VARIABLE
from kvbaton.core.errors import StartupError
from kvbaton.daemon.child import SETTLED_VARIABLE

_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
Chosen = dict[argparse.Action, tuple[str, Setting]]
"""With the name that each was set under, which for a switch may start with `no-`."""


def parse_command(
    parser: argparse.ArgumentParser, argv: list[str], environment: Mapping[str, str]
) -> argparse.Namespace:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="YAML with a `flag: value` on each line. KVBATON_<FLAG> in the environment overrides it, and "
        "the command line both",
    )
    argv = expand(argv, parser)
    if {"-h", "--help"} & set(argv):
        return parser.parse_args(argv)
    flags = flags_of(parser)
    is_daemon = bool(parser.get_default("is_daemon"))
    argv, lacking = respell(argv, flags, is_daemon)
    from_environment = {} if environment.get(SETTLED_VARIABLE) else _read_environment(flags, environment)
    finder = argparse.ArgumentParser(parser.prog, add_help=False, allow_abbrev=False)
    finder.add_argument("--config", default=from_environment.pop("config", Setting("", None)).value)
    path = finder.parse_known_args(argv)[0].config
    needless: list[str] = []
    from_file = _read_file(parser, Path(path), flags, needless) if path else {}
    if is_daemon:
        lacking = _take_lacking(from_file, flags) | lacking
    problems = [problem for name, values in lacking.items() if (problem := _refusal(name, values))]
    for name in [name for name in from_file if name not in flags or name == "config"]:
        origin = from_file.pop(name).origin
        problems.append(f"{origin}: {parser.prog} has no setting {name!r:.80}; {_advice(parser, name)}")

    chosen: Chosen = {}
    for settings in (from_file, from_environment):
        given = {flags[name]: (name, each) for name, each in settings.items() if each.value not in (None, [])}
        chosen = _without(parser, chosen, set(given)) | given
    chosen = _without(parser, chosen, _typed(parser, argv))

    shapes = {action: action.nargs for action in chosen}
    for action in chosen:
        action.required = False
        if not action.option_strings:
            action.nargs = "?"
            action.default = None
    for group in parser._mutually_exclusive_groups:
        if chosen.keys() & group._group_actions:
            group.required = False
    for action in parser._actions if problems else ():  # A misspelled setting may be the missing one.
        action.required = False
    arguments, unknown = parser.parse_known_args(argv)
    for word in dict.fromkeys(each.partition("=")[0] for each in unknown if re.match("--?[^-0-9]", each)):
        advice = _advice(parser, word.lstrip("-").replace("_", "-")[:200], "--")
        problems.append(f"there is no flag {word!r:.80}; {advice}")
    if unknown and not problems:
        problems.append(f"{unknown[0]!r:.80} follows no flag that takes it; see --help")
    if problems:  # argparse would bury them under the usage, which fills a screen.
        raise StartupError(
            "\n  ".join([f"{len(problems)} problems:", *problems] if problems[1:] else problems)
        )
    if is_daemon:
        arguments.needless = [*(f"--{name}" for name in lacking), *needless]
    for action, (name, setting) in chosen.items():
        action.nargs = shapes[action]
        if action.option_strings or getattr(arguments, action.dest) is None:
            try:
                _apply(parser, arguments, action, name, setting.value or "")
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise StartupError(f"{setting.origin}: {name}: {error}") from None
    return arguments


def _read_file(
    parser: argparse.ArgumentParser, path: Path, flags: Mapping[str, argparse.Action], needless: list[str]
) -> dict[str, Setting]:
    """Adds to `needless` the sections that are for nodes which this command starts itself."""
    file = read_config(path)
    command = parser.prog.split()[-1]
    if foreign := parser.get_default("foreign_settings"):  # It may be other commands' file too.
        settings = own_settings(file, command, flags.keys(), foreign)
    else:
        settings = file.common | {name: Setting(str(path), "") for name in file.sections}
    if "prefillers" in flags:
        needless += [f"the section {name}" for name in file.sections if name != "router"]
    for name in [name for name in settings if "." in name]:
        flag, _, keys = name.partition(".")
        if flag in flags and flags[flag].metavar != "JSON":
            continue
        setting = settings.pop(name)
        whole = settings[flag].value if flag in settings else None
        value = json.dumps(setting.value) if isinstance(setting.value, list) else setting.value or "null"
        settings[flag] = Setting(setting.origin, with_keys(flag, str(whole or "{}"), [(keys, value)]))
    return settings


def _take_lacking(settings: dict[str, Setting], flags: Collection[str]) -> dict[str, list[str]]:
    """Removes the flags that only vLLM has, and returns those that are set."""
    found = {}
    for name in [name for name in settings if name not in flags]:
        if lacked := find_lacking(name):
            value = settings.pop(name).value
            if value and (lacked.nargs or _TRUTH.get(str(value).lower()) is not False):
                found[name] = value if isinstance(value, list) else [value]
    return found


def _refusal(name: str, values: list[str]) -> str | None:
    lacked = find_lacking(name)
    assert lacked
    if not lacked.reason or (values and all(map(lacked.is_harmless, values))):
        return None
    return f"--{name} is not supported: {lacked.reason}"


def _advice(parser: argparse.ArgumentParser, name: str, dashes: str = "") -> str:
    own = flags_of(parser).keys() - {"config"}
    of_daemons = cluster_settings() if parser.get_default("is_daemon") else set()
    if name in of_daemons - own:
        return "it belongs to another of router, prefiller, decoder and serve"
    if (flag := name.partition(".")[0]) != name and flag in own:
        return f"{dashes}{flag} takes no JSON, and so has no keys"
    if close := difflib.get_close_matches(flag.lower(), own | of_daemons, 1, 0.85):
        return f"did you mean {dashes}{close[0]}?"
    [nearest] = difflib.get_close_matches(flag.lower(), own, 1, 0)
    return f"the nearest is {dashes}{nearest}; see --help"


def flags_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    flags: dict[str, argparse.Action] = {}
    for action in parser._actions:
        names = [option[2:] for option in action.option_strings if option.startswith("--")]
        if not action.option_strings and action.nargs is None:
            names = [action.dest.replace("_", "-")]
        flags |= {name: action for name in names if name != "help"}
    return flags


def _read_environment(
    flags: Mapping[str, argparse.Action], environment: Mapping[str, str]
) -> dict[str, Setting]:
    settings = {}
    for name, action in flags.items():
        variable = "KVBATON_" + name.upper().replace("-", "_")
        text = environment.get(variable, "").strip()
        # Kubernetes sets KVBATON_PORT=tcp://... in every pod beside a Service named kvbaton.
        if text and not (variable.endswith("_PORT") and text.startswith("tcp://")):
            value: str | list[str] = text
            if variable == API_KEY_VARIABLE:
                value = text.split()
            elif _takes_many(action) and text[0] != "{":
                value = text.replace(",", " ").split()
            settings[name] = Setting(f"${variable}", value)
    return settings


def _typed(parser: argparse.ArgumentParser, argv: list[str]) -> set[argparse.Action]:
    """The flags on the command line, which may be abbreviated."""
    options = parser._option_string_actions
    typed = set()
    for word in argv[: argv.index("--") if "--" in argv else None]:
        if (flag := word.partition("=")[0]) in options:
            typed.add(options[flag])
        elif flag.startswith("--"):
            typed |= {action for option, action in options.items() if option.startswith(flag)}
    return typed


def _without(parser: argparse.ArgumentParser, chosen: Chosen, winners: set[argparse.Action]) -> Chosen:
    """A flag also overrides those that it excludes."""
    groups = [set(group._group_actions) for group in parser._mutually_exclusive_groups]
    beaten = winners.union(*(group for group in groups if group & winners))
    return {action: each for action, each in chosen.items() if action not in beaten}


def _takes_many(action: argparse.Action) -> bool:
    return action.nargs in ("+", "*") or (isinstance(action.nargs, int) and action.nargs > 0)


def _apply(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    action: argparse.Action,
    name: str,
    value: str | list[str],
) -> None:
    if isinstance(value, list) and action.metavar == "LIST":
        value = json.dumps(value)
    if isinstance(value, list) and not _takes_many(action):
        if name != "api-key":
            raise ValueError("takes one value, not a list")
        value = value[0]  # A client needs one of a router's keys.
    if action.nargs == 0:
        if (truth := _TRUTH.get(str(value).lower())) is None:
            raise ValueError(f"must be true or false, not {value!r:.80}")
        opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
        if (option := f"--{name if truth else opposite}") in action.option_strings:
            action(parser, arguments, [], option)
        return
    convert = action.type if callable(action.type) else str
    values: list[Any] = [convert(text) for text in (value if isinstance(value, list) else [value])]
    if isinstance(action.nargs, int) and len(values) != action.nargs:
        raise ValueError(f"takes {action.nargs} values")
    if action.choices and any(each not in action.choices for each in values):
        raise ValueError(f"must be one of {', '.join(map(str, action.choices))}, not {value!r:.80}")
    action(parser, arguments, values if _takes_many(action) else values[0], f"--{name}")
