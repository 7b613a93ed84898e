"""The peer of `serve`: FastAPI around the stock pipeline, on uvicorn with uvloop and httptools.

/threads runs it in FastAPI's thread pool, as `def` does, and /loop in the event loop. Either may be
the faster. Once ready it prints its URL, as `snugfit serve --json` does.
"""

import json
import socket
import sys

import transformers
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel


class Body(BaseModel):
    inputs: str


def main() -> None:
    app, classify = (
        FastAPI(),
        transformers.pipeline("text-classification", sys.argv[1], device="cpu"),
    )

    @app.post("/threads")
    def in_threads(body: Body) -> list[dict]:
        return classify(body.inputs, truncation=True)

    @app.post("/loop")
    async def in_loop(body: Body) -> list[dict]:
        return classify(body.inputs, truncation=True)

    listener = socket.create_server(("127.0.0.1", 0))
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error", access_log=False)).run([listener])


if __name__ == "__main__":
    main()
