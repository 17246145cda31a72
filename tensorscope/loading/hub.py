"""How a Hugging Face model is named. The command line asks this before it imports torch."""

import re
from urllib.parse import unquote, urlsplit

from tensorscope.errors import LoadError

# A repository has at least one of these, by which its kind is known.
CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
HUB_CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)
PROCESSOR_CONFIGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")

_PREFIX = re.compile(r"\s*hf:\s*(//)?", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*https?://(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)


def is_hub_source(source: object) -> bool:
    """Whether it is written as `hf:NAME`, or is the address of a page on the Hub."""
    return isinstance(source, str) and bool(_PREFIX.match(source) or _ADDRESS.match(source))


def hub_name(source: str) -> str:
    """What follows `hf:`. An address becomes `OWNER/MODEL/SUBFOLDER@REVISION`."""
    name = (source[prefix.end() :] if (prefix := _PREFIX.match(source)) else source).strip()
    if not _ADDRESS.match(name):
        return name
    match [unquote(x) for x in urlsplit(name).path.strip("/").split("/")]:
        case [owner, model, "tree" | "commit", revision, *subfolder]:
            return "/".join([owner, model, *subfolder]) + f"@{revision}" * (revision != "main")
        case [owner, model, "blob" | "resolve" | "raw", *_]:
            raise LoadError(
                f"{name} is one file. Download it and give its path, or load 'hf:{owner}/{model}'."
            )
        case parts:
            return "/".join(parts[:2])
