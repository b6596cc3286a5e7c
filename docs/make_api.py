"""Write the API reference from the docstrings: python docs/make_api.py"""

import ast
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "One call": {
        "argand": "receive transmit Received ArgandError",
        "argand.stream": "Packet",
        "argand.stream.headers.packets": "HeaderPacket",
    },
    "Data sets": {"argand_sim.datasets": "DataSet", "argand_sim.datasets.shards": "Item"},
    "Your own networks": {
        "argand.phy.grid": "Grid",
        "argand.phy.detection": "Observation Detection LinearDetector",
        "argand.phy.detection.soft_bits": "soft_symbols",
        "argand.receivers": "load_receiver load_detector",
        "argand.phy.turbo": "Reception",
    },
    "Complex layers": {
        "argand.nn": "ComplexLinear ComplexConv1d ComplexConv2d ModReLU CReLU ComplexBatchNorm "
        "Stacked bit_cross_entropy nmse",
    },
    "Waveforms": {"argand.waveform": "load_waveform Waveform FrameLayout Constellation"},
    "Flowgraphs": {"argand.graphs": "Graph block_type", "argand.stream": "Block Samples Symbols"},
    "Channels": {"argand_sim.channels": "ChannelModel", "argand_sim.stream": "Channel"},
}
METHODS = {
    "Received": "payloads",
    "DataSet": "batch",
    "Grid": "lmmse on_data on_grid",
    "Detection": "of",
    "Waveform": "encode decode transmit nearest gain",
    "Constellation": "named points map nearest",
    "Graph": "add build run",
    "Block": "run flush close",
}
HEAD = """# API reference

This page is generated from the docstrings by `python docs/make_api.py`. Shapes use the
[usual axis names](conventions.md#axes). [`argand.field`](fields.md) and
[custom waveforms](waveforms.md) have pages of their own.
"""


def parameters(function):
    """Its parameters and their defaults as the source has them, without types."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = definition.args
    for each in ast.walk(arguments):
        if isinstance(each, ast.arg):
            each.annotation = None
    return re.sub(r"^(self|cls)(, |$)", "", ast.unparse(arguments))


def signature(name, thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return f"{name}({parameters(thing)})"
    if not inspect.isclass(thing):
        return name
    if fields := getattr(thing, "_fields", None) or getattr(thing, "__dataclass_fields__", None):
        return f"{name}({', '.join(fields)})"
    is_ours = getattr(thing.__init__, "__module__", "").startswith("argand")
    return f"{name}({parameters(thing.__init__)})" if is_ours else name


def markdown(docstring):
    """Turn each entry under a heading such as "Args:" into an item of a list."""
    lines, is_listing = [], False
    for line in docstring.replace("*", r"\*").splitlines():
        if re.fullmatch(r"[A-Z]\w+:", line):
            is_listing = True
            lines += ["", f"{'Arguments:' if line == 'Args:' else line}", ""]
        elif is_listing and (entry := re.match(r"    (\w[\w, ]*): (.*)", line)):
            names = ", ".join(f"`{name}`" for name in entry[1].split(", "))
            lines.append(f"- {names}: {entry[2]}")
        else:
            lines.append(f"  {line.strip()}" if is_listing and line else line)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


def entry(module, name):
    thing = pkgutil.resolve_name(f"{module}:{name}")
    parts = [f"### {name}", f"`{signature(f'{module}.{name}', thing)}`"]
    parts.append(markdown(inspect.getdoc(thing)))
    for method in METHODS.get(name, "").split():
        member = getattr(thing, method)
        parts.append(f"**`{signature(f'.{method}', member)}`** {markdown(inspect.getdoc(member))}")
    return "\n\n".join(parts)


def reference():
    parts = [HEAD.rstrip()]
    for title, modules in SECTIONS.items():
        parts.append(f"## {title}")
        parts += [entry(module, name) for module in modules for name in modules[module].split()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
