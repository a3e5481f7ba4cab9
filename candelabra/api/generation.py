"""One job in, one stream of deltas out. Every dialect translates to the first and from the second."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from msgspec import Struct

from candelabra.api.prompts import Prompt
from candelabra.api.reasoning import ReasoningParser
from candelabra.api.stops import StopScanner
from candelabra.api.tokenizer import Detokenizer, Tokenizer
from candelabra.comm.messages import Logprobs
from candelabra.errors import CandelabraError
from candelabra.runtime.request import Finish, Output, Request

Generate = Callable[[Request], AsyncGenerator[Output, None]]

LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class GenerationError(CandelabraError):
    """The engine gave up on a request that it had accepted."""


class Choice(Struct, frozen=True):
    prompt: Prompt
    request: Request


class Job(Struct, frozen=True, kw_only=True):
    choices: list[Choice]  # `n` in a row for each prompt
    n: int = 1
    stop_strings: tuple[str, ...] = ()
    skip_special_tokens: bool = True
    echo: bool = False
    echo_only: bool = False  # the engine must generate a token, but nobody wants it


class Token(Struct):
    id: int
    offset: int  # where it starts in the choice's text, in characters
    logprobs: Logprobs | None


class Delta(Struct, kw_only=True):
    """What one choice has gained. A whole choice is the sum of its deltas."""

    index: int
    first: bool = False
    reasoning: str = ""
    text: str = ""
    echoed: list[Token] = []
    tokens: list[Token] = []
    finish: Finish | None = None
    stop: str | int | None = None  # the string or token that ended it
    cached_tokens: int = 0


class Usage:
    """Counts tokens as the deltas pass. A prompt counts once, however many choices it has."""

    def __init__(self, job: Job) -> None:
        self._n = job.n
        self.prompt = sum(len(choice.prompt.tokens) for choice in job.choices[:: job.n])
        self.cached = 0
        self.completion = 0

    def add(self, delta: Delta) -> None:
        self.completion += len(delta.tokens)
        if delta.first and delta.index % self._n == 0:
            self.cached += delta.cached_tokens


class Writer:
    """Turns one choice's tokens into deltas: characters, then stop strings, then reasoning."""

    def __init__(self, job: Job, index: int, tokenizer: Tokenizer) -> None:
        self._job, self._index, self._tokenizer = job, index, tokenizer
        self._prompt = job.choices[index].prompt
        self._detokenizer = Detokenizer(tokenizer, job.skip_special_tokens)
        self._stops = StopScanner(job.stop_strings)
        self._parser = ReasoningParser(self._prompt.thinking) if self._prompt.chat else None
        self._first = True
        self._offset = 0
        if not self._prompt.chat:  # the reply continues the prompt, perhaps in the middle of a character
            for token in self._prompt.tokens[-LONGEST_CHARACTER:]:
                self._detokenizer.feed(token)

    def echo(self, output: Output) -> Delta:
        detokenizer = Detokenizer(self._tokenizer, skip_special=False)
        pieces = [detokenizer.feed(token) for token in self._prompt.tokens]
        text = "".join(pieces) if self._prompt.text is None else self._prompt.text
        scores = iter([None, *output.prompt_logprobs])
        delta = self._begin(output)
        self._offset = len(text) - sum(map(len, pieces))  # below zero by a BOS that the text never had
        for token, piece in zip(self._prompt.tokens, pieces, strict=True):
            delta.echoed.append(Token(token, max(self._offset, 0), next(scores, None)))
            self._offset += len(piece)
        delta.text = text
        delta.finish = "length" if self._job.echo_only else None
        return delta

    def write(self, output: Output) -> Delta:
        delta = self._begin(output)
        delta.tokens.append(Token(output.token, self._offset, output.logprobs))
        piece = "" if output.finish == "stop" else self._detokenizer.feed(output.token)
        self._offset += len(piece)
        delta.text = self._stops.feed(piece)
        if self._stops.found:
            delta.finish, delta.stop = "stop", self._stops.found
        elif output.finish:
            delta.text += self._stops.held
            delta.finish, delta.stop = output.finish, output.token if output.finish == "stop" else None
        if self._parser:
            delta.reasoning, delta.text = self._parser.feed(delta.text, last=delta.finish is not None)
        return delta

    def _begin(self, output: Output) -> Delta:
        first, self._first = self._first, False
        return Delta(index=self._index, first=first, cached_tokens=output.cached_tokens)


async def run(job: Job, generate: Generate, tokenizer: Tokenizer) -> AsyncGenerator[Delta, None]:
    """The deltas of all choices, as they come. Closing the stream, or one choice's failure, ends them all."""
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    async def follow(index: int) -> None:
        try:
            writer, echo = Writer(job, index, tokenizer), job.echo
            async with aclosing(generate(job.choices[index].request)) as outputs:
                async for output in outputs:
                    if output.finish == "error":
                        raise GenerationError(output.error)
                    if echo:
                        queue.put_nowait(await asyncio.to_thread(writer.echo, output))
                        echo = False
                    if job.echo_only:
                        return
                    queue.put_nowait(delta := writer.write(output))
                    if delta.finish:
                        return
            raise GenerationError("the engine ended the reply early")
        except Exception as error:
            queue.put_nowait(error)

    tasks = [asyncio.create_task(follow(index)) for index in range(len(job.choices))]
    try:
        unfinished = len(tasks)
        while unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= item.finish is not None
            yield item
    except BaseException:
        for task in tasks:
            task.cancel()
        raise
    finally:
        await asyncio.wait(tasks)


async def collect(deltas: AsyncGenerator[Delta, None]) -> list[Delta]:
    """Each choice as a single delta, in order."""
    choices: dict[int, list[Delta]] = {}
    async with aclosing(deltas):
        async for delta in deltas:
            choices.setdefault(delta.index, []).append(delta)
    return [
        Delta(
            index=index,
            first=True,
            reasoning="".join(part.reasoning for part in parts),
            text="".join(part.text for part in parts),
            echoed=parts[0].echoed,
            tokens=[token for part in parts for token in part.tokens],
            finish=parts[-1].finish,
            stop=parts[-1].stop,
            cached_tokens=parts[0].cached_tokens,
        )
        for index, parts in sorted(choices.items())
    ]
