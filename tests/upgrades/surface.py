"""All that a program, or a daemon of another release, may rely on: one fact to a line."""

import importlib
import inspect
import pkgutil

import click
import msgspec

import astraray
import astraray_proto
from astraray import aio, manifest
from astraray.links import Message
from astraray_ops import cli

_FRAMES = (
    *("astraray.routing.messages", "astraray.artifacts.messages", "astraray.artifacts.transfer"),
    *("astraray.runtimes.builders", "astraray_agent.crew", "astraray_control.depot.allowances"),
)


def facts():
    return {*_protos(), *_frames(), *_commands(cli.astraray, "astraray"), *_sdk(), *_manifest()}


def broken(released, current):
    """What is gone, and what has newly become required of something that was there."""
    owners = {fact.partition(":")[0] for fact in released}
    demands = {fact for fact in current - released if ": needs " in fact and fact.partition(":")[0] in owners}
    return sorted({fact for fact in released - current if ": needs " not in fact} | demands)


def _protos():
    for _, name, _ in pkgutil.iter_modules(astraray_proto.__path__):
        if name.endswith("_pb2"):
            file = importlib.import_module(f"astraray_proto.{name}").DESCRIPTOR
            yield from _messages(file.message_types_by_name.values(), file.enum_types_by_name.values())
            for it in (method for service in file.services_by_name.values() for method in service.methods):
                takes, gives = ("stream " * streams for streams in (it.client_streaming, it.server_streaming))
                yield f"rpc {it.full_name}: {takes}{it.input_type.name} -> {gives}{it.output_type.name}"


def _messages(messages, enums):
    for enum in enums:
        yield from (f"enum {enum.full_name}: {value.number} {value.name}" for value in enum.values)
    for message in messages:
        for it in message.fields:
            kind = getattr(it.message_type or it.enum_type, "name", it.type)
            traits = " repeated" * it.is_repeated + (f" in {it.containing_oneof.name}" if it.containing_oneof else "")
            yield f"message {message.full_name}: {it.number} {it.name} {kind}{traits}"
        yield from _messages(message.nested_types, message.enum_types)


def _frames():
    for module in map(importlib.import_module, _FRAMES):
        for kind in _defined(module, Message):
            yield from _fields(f"frame {kind.__struct_config__.tag}", kind)


def _fields(owner, kind):
    yield f"{owner}: exists"
    for field in msgspec.structs.fields(kind):
        yield from _takes(owner, field.name, field.required)


def _manifest():
    for kind in _defined(manifest, msgspec.Struct):
        yield from _fields(f"manifest {kind.__name__}", kind)


def _defined(module, base):
    classes = (kind for _, kind in inspect.getmembers(module, inspect.isclass))
    return [kind for kind in classes if issubclass(kind, base) and kind.__module__ == module.__name__]


def _takes(owner, name, required):
    yield f"{owner}: has {name}"
    if required:
        yield f"{owner}: needs {name}"


def _commands(command, path):
    yield f"command {path}: exists"
    for at, it in enumerate(it for it in command.params if isinstance(it, click.Argument)):
        yield from _takes(f"command {path}", f"argument {at + 1}", it.required)
    for it in (it for it in command.params if isinstance(it, click.Option)):
        for flag in (*it.opts, *it.secondary_opts):
            yield from _takes(f"command {path}", flag, it.required)
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _sdk():
    public = {f"astraray.{name}": getattr(astraray, name) for name in astraray.__all__}
    for name, it in (
        public | {f"astraray.aio.{name}": getattr(aio, name) for name in ("connect", "Fleet", "App")}
    ).items():
        yield f"python {name}: exists"
        if inspect.isclass(it):
            yield from (f"python {name}: has {field}" for field in getattr(it, "__struct_fields__", ()))
        methods = inspect.getmembers(it, inspect.isfunction) if inspect.isclass(it) else []
        functions = {f"{name}.{method}": function for method, function in methods if method[0] != "_"}
        for owner, function in (functions | ({name: it} if inspect.isfunction(it) else {})).items():
            yield f"python {owner}: exists"
            for at, word in enumerate(inspect.signature(function).parameters.values()):
                place = "" if word.kind is word.KEYWORD_ONLY else f" at {at}"
                yield from _takes(f"python {owner}", f"{word.name}{place}", word.default is word.empty)
