"""Fourier transforms. A last axis of size 1 holds real numbers, and one of size 2 complex ones."""

import torch

from tensorscope.onnx.lowering.node import OpNode
from tensorscope.onnx.lowering.registry import operator
from tensorscope.onnx.lowering.symbols import Symbol


@operator("DFT", since=17)
def dft(node: OpNode, x: Symbol, length: Symbol | None = None, axis: Symbol | None = None) -> str:
    return node.call(
        fourier_transform,
        x,
        length.item() if length else None,
        axis.item() if axis else node.get("axis", -2),
        inverse=bool(node["inverse"]),
        onesided=bool(node["onesided"]),
    )


def fourier_transform(
    x: torch.Tensor, length: int | None, axis: int, inverse: bool, onesided: bool
) -> torch.Tensor:
    """The DFT along `axis`. The last axis holds the real part and any imaginary part."""
    axis, parts = axis % x.ndim, x.to(torch.promote_types(x.dtype, torch.float32)).unbind(-1)
    signal = torch.complex(*parts) if len(parts) == 2 else parts[0]
    if inverse and onesided:
        real: torch.Tensor = torch.fft.irfft(signal, length, axis)
        return real[..., None].to(x.dtype)
    spectrum = (torch.fft.ifft if inverse else torch.fft.fft)(signal, length, axis)
    if onesided:
        spectrum = spectrum.narrow(axis, 0, spectrum.shape[axis] // 2 + 1)
    return torch.view_as_real(spectrum.resolve_conj()).to(x.dtype)


@operator("STFT", since=17)
def stft(
    node: OpNode,
    x: Symbol,
    step: Symbol,
    window: Symbol | None = None,
    length: Symbol | None = None,
) -> str:
    size = length.item() if length else f"{window}.shape[0]" if window else f"{x}.shape[1]"
    signal = f"{x}[..., None]" if x.rank == 2 else x  # as torch exports it
    # In float32 a steady frame can cancel to exactly 0, and a phase taken as imag / real is NaN.
    frames = f"{signal}.double().unfold(1, {size}, {step.item()}).mT"
    windowed = node.let(f"{frames} * {window}[:, None]" if window else frames, "frames")
    onesided = bool(node["onesided"])
    spectra = node.call(fourier_transform, windowed, None, 2, inverse=False, onesided=onesided)
    return f"{spectra}.to({x}.dtype)"


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    node: OpNode, bands: Symbol, length: Symbol, rate: Symbol, low: Symbol, high: Symbol
) -> str:
    numbers = [value.item() for value in (bands, length, rate, low, high)]
    dtype = node.dtype(node["output_datatype"])
    return f"{node.call(mel_weights, *numbers)}.to({node.device}, {dtype})"


def mel_weights(bands: int, length: int, rate: int, low: float, high: float) -> torch.Tensor:
    """A triangle over the bins of a spectrum for each mel band, with corners on whole bins."""
    start, end = (
        2595 * (1 + torch.tensor([low, high], dtype=torch.float64, device="cpu") / 700).log10()
    )
    mels = start + torch.arange(bands + 2, device="cpu") * (end - start) / (bands + 2)
    corners = ((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate).floor()
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = torch.arange(length // 2 + 1, device="cpu")[:, None]
    slopes = torch.where(
        bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak)
    )
    return torch.where(bins == peak, 1, slopes.clamp(min=0))
