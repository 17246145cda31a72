"""The front end's bundles, which are built when the package is."""

from importlib.resources import files


def asset(name: str) -> str:
    return files("tensorscope").joinpath("static", name).read_text(encoding="utf-8")


def layout_worker() -> bytes:
    """The script of ELK's worker, gzipped."""
    return files("tensorscope").joinpath("static", "elk-worker.min.js.gz").read_bytes()
