"""The cache's and the queue's figures, in Prometheus's text format."""

from collections.abc import Mapping

from strata_core.serve.worker import Worker

MEDIA_TYPE = "text/plain; version=0.0.4"


def metrics_text(engine: Worker) -> str:
    stats, usage = engine.stats, engine.usage
    families = (
        _plain("expert_hits_total", "Visits to an expert that was in the cache.", stats.hits),
        _plain("expert_misses_total", "Visits to an expert that was not.", stats.misses),
        _plain("expert_evictions_total", "Experts that lost their slot.", stats.evictions),
        _labelled("expert_bytes_total", "Bytes of experts served from each tier.", "tier", stats.bytes_by_tier),
        _plain("prompt_tokens_total", "Tokens of prompts, reused or not.", usage.prompt),
        _plain("cached_tokens_total", "Tokens of prompts that were reused.", usage.cached),
        _plain("generated_tokens_total", "Tokens generated.", usage.generated),
        _labelled("requests_total", "Well-formed requests for text, by how they ended.", "outcome", engine.outcomes),
        _plain("requests_running", "Requests that the model is working on.", engine.running),
        _plain("requests_waiting", "Requests in the queue.", engine.waiting),
    )
    return "".join(families)


def _head(name: str, meaning: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"# HELP strata_{name} {meaning}\n# TYPE strata_{name} {kind}\n"


def _plain(name: str, meaning: str, value: int) -> str:
    return f"{_head(name, meaning)}strata_{name} {value}\n"


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, int]) -> str:
    samples = (f'strata_{name}{{{label}="{key}"}} {value}\n' for key, value in values.items())
    return _head(name, meaning) + "".join(samples)
