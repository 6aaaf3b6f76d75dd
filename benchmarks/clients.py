"""Time to first token and gaps between tokens through `strata serve`, and the time to return to a long conversation.

Further flags go to the server. Prompts are token ids, each client's 1,000 on from the last one's.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from time import perf_counter

import numpy as np
from figures import print_heading, print_row

VOCABULARY = 8192


def token_times(port: int, first: int, prompt: int, tokens: int) -> list[float]:
    """Returns the seconds from the request to each streamed piece of its answer."""
    ids = [(first + position) % VOCABULARY for position in range(prompt)]
    body = {"prompt": ids, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        data, start = json.dumps(body), perf_counter()
        connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        if (reply := connection.getresponse()).status != 200:
            sys.exit(reply.read().decode())
        return [perf_counter() - start for line in reply if line.startswith(b"data: {")]


def measure(port: int, arguments: argparse.Namespace) -> None:
    def run(clients: int, first: int) -> list[list[float]]:
        with ThreadPoolExecutor(clients) as pool:
            starts = range(first, first + 1000 * clients, 1000)
            return list(pool.map(lambda at: token_times(port, at, arguments.prompt, arguments.tokens), starts))

    run(max(arguments.clients), 0)  # records the graphs
    print_heading("Clients", "First token, ms: median", "Most", "Gap, ms: median", "99th percentile", "tok/s in all")
    for first, clients in enumerate(arguments.clients, 1):
        times = run(clients, first)
        firsts, gaps = [each[0] for each in times], np.concatenate([np.diff(each[:-1]) for each in times])
        seconds = *np.percentile(firsts, [50, 100]), *np.percentile(gaps, [50, 99])
        rate = clients * arguments.tokens / max(each[-1] for each in times)
        print_row([str(clients), *(f"{1e3 * each:,.1f}" for each in seconds), f"{rate:,.0f}"])
    if arguments.conversation:
        *_, seconds_back = (token_times(port, first, arguments.conversation, 1)[0] for first in (100, 200) * 3)
        print(f"\nBack to one of two conversations of {arguments.conversation:,} tokens: {seconds_back:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as that of `trace_model.py --text`")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--conversation", type=int, default=0, help="its tokens; with no room for two, they swap")
    arguments, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "strata_core", "serve", arguments.model, "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as reader:
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.match(r"serving .* at http://127\.0\.0\.1:(\d+)", line):
                    reader.submit(server.stderr.read)  # a full pipe would stop the server
                    return measure(int(found[1]), arguments)
            sys.exit("the server did not start")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
