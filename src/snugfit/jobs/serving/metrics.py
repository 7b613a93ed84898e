"""What `/metrics` reports. No label holds anything that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "snugfit_requests", "Requests that have ended.", ["route", "status"], registry=own
        )
        self.seconds = Histogram(
            "snugfit_request_duration_seconds", "The time to a reply.", ["route"], registry=own
        )
        self.active = Gauge("snugfit_active_requests", "Requests under way.", registry=own)
        self.truncated = Counter(
            "snugfit_truncated_inputs", "Inputs cut to the model's length limit.", registry=own
        )
        sizes = [1 << n for n in range(18)]
        self._batch_size = Histogram(
            "snugfit_batch_size", "Requests in a batch.", buckets=sizes[:10], registry=own
        )
        self._batch_tokens = Histogram(
            "snugfit_batch_tokens", "Tokens in a batch.", buckets=sizes[4:], registry=own
        )

    def observe_batch(self, requests: int, tokens: int) -> None:
        self._batch_size.observe(requests)
        self._batch_tokens.observe(tokens)
