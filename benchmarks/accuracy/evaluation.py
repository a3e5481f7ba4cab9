"""Show that lm-eval gives the same scores through the server as by transformers, and that guidellm runs.

It installs both tools into an environment of their own in the work folder, which a second run reuses.
"""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.accuracy.evaluation_tasks import write_tasks
from testkit.server.process import SMOL, serve

TOOLS = "lm-eval[api,hf]==0.4.13", "guidellm==0.8.1", "transformers==5.27.1"
COUNTED = "acc", "acc_norm", "exact_match"  # these scores must be equal
TOLERANCE = 0.01  # relative, for the others: the server's cache has 16 bits
BOUND = 0.05  # on the error of each log-likelihood
REQUESTS, STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 4, 64, 16


class Tools:
    """lm-eval and guidellm, in an environment of their own."""

    def __init__(self, work, torch):
        self.work = work
        if not (work / "venv").exists():
            subprocess.run([sys.executable, "-m", "venv", work / "venv"], check=True)
        self.run("pip", "install", torch)  # first and alone, or the tools would pull in their own choice
        self.run("pip", "install", torch, *TOOLS)

    def run(self, program, *arguments):
        print(program, *arguments, file=sys.stderr)
        environment = os.environ | {
            "HF_DATASETS_CACHE": str(self.work / "datasets"),
            "GUIDELLM__MAX_WORKER_PROCESSES": "1",
        }
        environment.pop("OPENAI_API_KEY", None)
        log = self.work / f"{program}.log"
        with log.open("w") as file:
            command = [self.work / "venv" / "bin" / program, *arguments]
            if subprocess.run(command, stdout=file, stderr=file, cwd=self.work, env=environment).returncode:
                sys.exit(f"{program} failed:\n{log.read_text()[-4000:]}")


def lm_eval(tools, backend, settings):
    """Returns the scores by (task, metric), and what the backend answered by task."""
    tasks, out = write_tasks(tools.work / "tasks"), tools.work / backend
    shutil.rmtree(out, ignore_errors=True)
    tools.run(
        *("lm_eval", "--model", backend, "--model_args", settings, "--device", "cpu", "--batch_size", "8"),
        *("--tasks", ",".join(tasks), "--include_path", "tasks", "--output_path", out, "--log_samples"),
    )
    (report,) = out.rglob("results_*.json")
    results, scores, answers = json.loads(report.read_text())["results"], {}, {}
    for task in tasks:
        for key, score in results[task].items():
            if key.endswith(",none") and "stderr" not in key:
                scores[task, key.removesuffix(",none")] = score
        (samples,) = out.rglob(f"samples_{task}_*.jsonl")
        with samples.open() as lines:
            answers[task] = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
    return scores, answers


def compare(ours, theirs):
    """Prints a table, and yields what differs."""
    (scores, answers), (wanted_scores, wanted_answers) = ours, theirs
    print("| task | metric | transformers | server |\n| --- | --- | --- | --- |")
    for (task, metric), wanted in wanted_scores.items():
        score = scores[task, metric]
        print(f"| {task} | {metric} | {wanted:.4f} | {score:.4f} |")
        if not math.isclose(score, wanted, rel_tol=0 if metric in COUNTED else TOLERANCE):
            yield f"{metric} of {task} is {score}, not {wanted}"

    def pairs(*tasks):
        return [pair for task in tasks for pair in zip(answers[task], wanted_answers[task], strict=True)]

    scored = pairs("choice", "last_word")  # each answer is a log-likelihood, and whether it is the greedy one
    error = max(abs(float(answer[0]) - float(wanted[0])) for answer, wanted in scored)
    print(f"\nthe largest error of {len(scored)} log-likelihoods is {error:.4f}")
    if error > BOUND:
        yield f"a log-likelihood is off by more than {BOUND}"
    if any(answer[1] != wanted[1] for answer, wanted in scored):
        yield "the backends disagree on whether a continuation is the greedy one"
    for text, wanted in pairs("generate"):
        if text != wanted:
            yield f"generated {text!r}, not {wanted!r}"


def guidellm(tools, url, route):
    """Prints a line, and yields what went wrong."""
    report = tools.work / "guidellm.json"
    report.unlink(missing_ok=True)
    tools.run(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={url},request_format={route}"),
        *("--profile", f"kind=concurrent,streams={STREAMS}"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--constraint", "kind=max_duration,seconds=600"),
        *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--output", f"kind=json,path={report}", "--disable-progress"),
    )
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    counts = {state: len(requests[state]) for state in ("successful", "incomplete", "errored")}
    lengths = {request["output_tokens"] for request in requests["successful"]}
    print(f"guidellm on {route}: {counts}, with replies of {lengths} tokens")
    if counts != {"successful": REQUESTS, "incomplete": 0, "errored": 0} or lengths != {OUTPUT_TOKENS}:
        yield f"guidellm on {route} did not get {REQUESTS} replies of {OUTPUT_TOKENS} tokens"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the environment, the tasks and the logs")
    parser.add_argument("--torch", default="torch==2.13.0", help="for the tools (default: %(default)s)")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    tools = Tools(options.work.resolve(), options.torch)

    theirs = lm_eval(tools, "hf", f"pretrained={SMOL},dtype=float32")
    with serve(SMOL, "--h", "127.0.0.1") as server:
        settings = f"model={SMOL},base_url={server.url}/v1/completions,tokenizer_backend=remote,max_retries=1"
        faults = list(compare(lm_eval(tools, "local-completions", settings), theirs))
        for route in "/v1/chat/completions", "/v1/completions":
            faults += guidellm(tools, server.url, route)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
