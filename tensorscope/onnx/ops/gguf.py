"""DequantizePacked, for the GGUF formats with one scale to 32 elements."""

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol

_BLOCK_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
_BLOCK_BYTES |= {"iq4_nl": 18, "mxfp4": 17}


@operator("DequantizePacked", since=29)
def dequantize_packed(node: OpNode, x: Symbol) -> str:
    family, _, name = node["format"].partition(":")
    if family != "gguf" or name not in _BLOCK_BYTES:
        node.refuse(f"with format {node['format']!r}")
    y = node.call(decode_gguf, Code(f"{x}.reshape(-1, {_BLOCK_BYTES[name]})"), name)
    dtype = node.dtype(node["output_dtype"])
    return f"{node.call(f'{y}.reshape', node['shape'])}.to({dtype})"


def decode_gguf(blocks: torch.Tensor, name: str) -> torch.Tensor:
    """The 32 numbers in each row of bytes: a scale, perhaps a minimum, and then the codes."""
    codes = torch.cat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1).long()
    if name == "mxfp4":
        doubled = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12], device=blocks.device)
        return torch.cat([doubled, -doubled])[codes] * torch.exp2(blocks[:, :1].float() - 128)
    header = blocks[:, :4].flatten().view(torch.float16).float().view(-1, 2)
    scale, minimum = header[:, :1], header[:, 1:]
    if name.startswith("q8"):
        return scale * blocks[:, -32:].view(torch.int8)
    if name == "iq4_nl":
        levels = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
        return scale * scale.new_tensor(levels)[codes]
    if name.startswith("q5"):  # the fifth bits come first, in four bytes
        shifts = torch.arange(8, device=blocks.device)
        codes = codes + 16 * ((blocks[:, -20:-16, None] >> shifts) & 1).flatten(1)
    if name.endswith("_1"):
        return scale * codes + minimum
    return scale * (codes - (16 if name == "q5_0" else 8))
