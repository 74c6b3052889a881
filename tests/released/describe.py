"""Prints, as JSON, the flags, the protocol and the Python names of the tree in the working directory.

It runs on the released tree as on today's, so it uses nothing but what it describes.
"""

import argparse
import contextlib
import enum
import importlib
import importlib.util
import inspect
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

from google.protobuf import descriptor_pb2

COMMANDS = ["serve", "prefiller", "decoder", "router", "chat", "demo", "doctor", "plan"]
COMMANDS += [f"bench {name}" for name in ("serve", "plot", "profile", "decode", "fabric")]
SCRIPTS = [
    "examples/draw_answer.py",
    "scripts/bench-fabric/compare.py",
    "scripts/bench_routing.py",
    "scripts/bench_speculation.py",
    "scripts/check_plan.py",
    "scripts.bench_engine",
    "scripts.bench_images",
    "scripts.bench_scaling",
    "scripts.bench_split",
    "tests.cluster.chaos",
    "tests.simulation",
]
"""As the docs start them: a path, or a module for `python -m`."""
PLAIN_SCRIPTS = [
    "scripts/bench_kernels.py",
    "scripts/bench_lora.py",
    "scripts/bench_sharing.py",
    "scripts/plot_engines.py",
    "tests/cluster/overload.py",
    "tests/router/relay_speed.py",
]
"""These have no flags, so they are only imported."""
SHELL_SCRIPTS = ["scripts/check-guidellm", "scripts/demo", "scripts/install-libfabric", "scripts/test"]
GPU_LIBRARIES = [
    "flashinfer",
    "triton",
    "triton.experimental",
    "triton.experimental.gluon",
    "triton.experimental.gluon.language.nvidia",
    "triton.experimental.gluon.language.nvidia.ampere",
    "triton.experimental.gluon.language.nvidia.hopper",
    "triton.experimental.gluon.nvidia.hopper",
    "triton.language",
    "triton.language.extra",
    "triton.language.extra.cuda",
    "triton.tools.tensor_descriptor",
]
WORDS = ["-1", "0", "1", "0.5", "4096", "32k", "auto", "localhost:1"]
"""What a flag's type makes of these is pinned."""
NAMES = {
    "kvbaton.client": None,
    "kvbaton.errors": ["RequestError"],
    "kvbaton.vision.images": ["decode"],
    "kvbaton.vision.spatial": ["SCALE", "SCHEMAS"],
    "fabric_lib": None,
    "kv_messenger": None,
}
"""None stands for the module's `__all__`."""
PROTOCOLS = ["generation", "node", "router"]


class HelpAsked(Exception):
    pass


def parser_of(program, *words):
    def hand_over(parser, file=None):
        raise HelpAsked(parser)

    is_path = program.endswith(".py")
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", hand_over),
        mock.patch.object(sys, "argv", [program, *words, "--help"]),
        mock.patch.object(sys, "path", [str(Path(program).parent), *sys.path] if is_path else sys.path),
    ):
        try:
            (runpy.run_path if is_path else runpy.run_module)(program, run_name="__main__")
        except HelpAsked as asked:
            return asked.args[0]
    raise AssertionError(f"{program} {' '.join(words)} has no --help")


def flags(title, parser):
    found, required, positions = {}, [], 0
    for action in parser._actions:
        names = action.option_strings
        if not names:
            positions += 1
            names = [f"argument {positions}"]
        if action.required:
            required.append(names[0])
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                found |= flags(f"{title} {word}", inner)
        elif "--help" not in names:
            found |= {f"{title} {name}": flag(action) for name in names}
    return {title: {"required": required}} | found


def flag(action):
    facts = {"nargs": action.nargs, "default": json.dumps(action.default, default=str)}
    if isinstance(action, argparse._AppendAction):
        facts["repeats"] = True
    if action.choices:
        facts["choices"] = sorted(action.choices)
    elif action.type and action.type is not Path:
        facts["takes"] = []
        for word in WORDS:
            with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
                action.type(word)
                facts["takes"].append(word)
    return facts


def protocol(name):
    module = importlib.import_module(f"kvbaton.wire.v1.{name}_pb2")
    file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    found = {module.__name__: {"has": [each.name for each in (*file.message_type, *file.enum_type)]}}
    found |= declarations(file.package, file.message_type, file.enum_type)
    for service in file.service:
        stubs = importlib.import_module(f"{module.__name__}_grpc")
        found[stubs.__name__] = {
            "has": sorted(each for each in vars(stubs) if "Stub" in each or "Servicer" in each)
        }
        for method in service.method:
            found[f"{file.package}.{service.name}/{method.name}"] = {
                "takes": ("stream " if method.client_streaming else "") + method.input_type,
                "gives": ("stream " if method.server_streaming else "") + method.output_type,
            }
    return found


def declarations(scope, messages, enums):
    found = {f"{scope}.{each.name}": {value.name: value.number for value in each.value} for each in enums}
    for message in messages:
        name = f"{scope}.{message.name}"
        found[name] = {}
        for field in message.field:
            found[f"{name}.{field.name}"] = {
                "number": field.number,
                "type": field.type_name or field.Type.Name(field.type),
                "label": field.Label.Name(field.label),
                "oneof": message.oneof_decl[field.oneof_index].name
                if field.HasField("oneof_index")
                else None,
            }
        found |= declarations(name, message.nested_type, message.enum_type)
    return found


def exported(name, value):
    if hasattr(value, "__optional_keys__"):
        return {name: {"keys": sorted(value.__annotations__), "required": sorted(value.__required_keys__)}}
    if inspect.isfunction(value):
        return {name: signature(value)}
    if isinstance(value, tuple):
        return {name: list(value)}
    if isinstance(value, dict):
        return {f"{name}[{key}]": json.dumps(each, sort_keys=True) for key, each in value.items()}
    if not inspect.isclass(value):
        return {name: value if isinstance(value, int) else {}}
    found = {name: {"is_error": issubclass(value, Exception)}}
    for attribute, member in inspect.getmembers(value):
        if attribute.startswith("_") and attribute not in ("__init__", "__enter__", "__aenter__"):
            continue
        if inspect.isfunction(member) and member.__module__ != "typing":
            found[f"{name}.{attribute}"] = signature(member)
        elif isinstance(member, property):
            found[f"{name}.{attribute}"] = {}
    return found


def signature(function):
    facts = {"is_async": inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)}
    facts["required"] = []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self":
            continue
        parameter = facts[each.name] = {}
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            parameter["position"] = position
        if isinstance(each.default, int | float | str | bytes | enum.Enum | None):
            parameter["default"] = repr(each.default)
        elif each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            facts["required"].append(each.name)
    return facts


def describe():
    found = {"commands": {}, "scripts": {}, "protocol": {}, "names": {}}
    for command in COMMANDS:
        found["commands"] |= flags(command, parser_of("kvbaton", *command.split()))
    for script in SCRIPTS:
        found["scripts"] |= flags(script, parser_of(script))
    for name in PROTOCOLS:
        found["protocol"] |= protocol(name)
    for module_name, names in NAMES.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            found["names"] |= exported(f"{module_name}.{name}", getattr(module, name))
    # Last, since the scripts that need the `cuda` extra get stand-ins for it where it is not installed.
    if not importlib.util.find_spec("flashinfer"):
        sys.modules |= {name: mock.MagicMock() for name in GPU_LIBRARIES}
    found["scripts"] |= flags("scripts.bench_moe", parser_of("scripts.bench_moe"))
    for script in PLAIN_SCRIPTS:
        runpy.run_path(script)
        found["scripts"][script] = {}
    for script in SHELL_SCRIPTS:
        found["scripts"][script] = {"is_executable": os.access(script, os.X_OK)}
    return found


if __name__ == "__main__":
    print(json.dumps(describe()))
