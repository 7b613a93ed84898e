"""`snugfit serve`."""

from collections.abc import Callable
from typing import Any

from snugfit.core.console import log
from snugfit.core.extras import require
from snugfit.jobs.inference.model_info import find_trained
from snugfit.jobs.keywords import takes
from snugfit.jobs.options import ServeOptions
from snugfit.jobs.parsing import PathLike, parse, with_config


@takes(ServeOptions)
def serve(
    model: PathLike,
    *,
    config: PathLike | None = None,
    on_ready: Callable[[str], None] | None = None,
    **options: Any,
) -> None:
    """Serve a model over HTTP, until SIGTERM or Ctrl-C. docs/serving.md lists the routes.

    Args:
        model: A run's folder, an export, or any stock fine-tuned model or masked LM.
        on_ready: Gets the server's URL, once it takes requests.
        options: The flags of `snugfit serve`, such as `port=8000`.
    """
    settings = parse(ServeOptions, with_config(options, config))
    packages = "starlette", "uvicorn", "pydantic", "prometheus_client", "defusedxml"
    require("Serving", "serve", *packages)
    from snugfit.jobs.serving.access import Access
    from snugfit.jobs.serving.app import create_app
    from snugfit.jobs.serving.model import ServedModel
    from snugfit.jobs.serving.server import listen, resolve, run

    address = resolve(settings.host, settings.port)
    access = Access.of(settings, address)
    listen(address).close()  # so that a port in use is reported before the model loads
    served = ServedModel(find_trained(model, settings, allow_mlm=True), settings)
    served.warm_up()

    def announce(url: str) -> None:
        log.info(f"Serving {served.name} ({served.task}, on {served.where}) at {url}")
        if on_ready:
            on_ready(url)

    run(create_app(served, access), listen(address), announce)
