"""How a Hugging Face model is named. The command line asks this before it imports torch."""

# A repository has at least one of these, by which its kind is known.
CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
HUB_CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)


def is_hub_source(source: object) -> bool:
    """Whether it is written as `hf:NAME`."""
    return isinstance(source, str) and source.strip().lower().startswith("hf:")


def hub_name(source: str) -> str:
    """What follows `hf:`."""
    return source.strip()[3:].strip().removeprefix("//")
