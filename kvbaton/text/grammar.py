"""Structured output with llguidance: compiles constraints off the decode loop, and fills token masks."""

import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from llguidance.numpy import fill_next_token_bitmask_par

from kvbaton.core.errors import RequestError
from kvbaton.core.process import count_cores
from kvbaton.core.sampling import Constraint
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.text.output_grammar import JSON_STYLE

COMPILERS = 4
COMPILER_STACK_BYTES = 512 << 20
"""llguidance recurses along chains of rules, and an overflow would kill the node. This holds the longest
chain that fits in a constraint, and costs memory only as far as it is used."""


class Matcher:
    """Where one sequence stands in its grammar."""

    def __init__(self, state: LLMatcher, rewinds: bool) -> None:
        """llguidance cannot take tokens back in a grammar whose rules have stops or token limits."""
        self.state = state
        self.rewinds = rewinds

    @property
    def error(self) -> RequestError | None:
        if not self.state.is_error():
            return None
        return RequestError(f"the output constraint cannot be met: {self.state.get_error()[:1000]}")

    def advance(self, token: int) -> bool:
        """Returns whether the output is now complete."""
        self.state.consume_token(token)
        if error := self.error:
            raise error
        return self.state.is_stopped()


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._compilers = _start_compilers()
        self._maskers = LLExecutor(min(16, count_cores()))
        self._ends = checkpoint.eos_token_ids
        self._mask_words = _count_words(checkpoint.config.vocab_size)
        # Built now, because it holds the GIL for as long as hundreds of steps.
        self._tokenizer = _tokenizer(checkpoint)

    def compile(self, constraint: Constraint, n: int, output: list[int]) -> Future[list[Matcher]]:
        """Matchers that have seen `output`. The future raises `RequestError` for a bad grammar."""

        def matchers() -> list[Matcher]:
            # Anew for each request: copies of one matcher get their masks one after another, not in parallel.
            first = Matcher(self._compile(constraint), constraint.kind != "grammar")
            for token in output:
                first.advance(token)
            return [first, *(Matcher(first.state.deep_copy(), first.rewinds) for _ in range(n - 1))]

        return self._compilers.submit(matchers)

    def masks(self, sequences: list[tuple[Matcher | None, list[int]]], width: int) -> np.ndarray:
        """[sequence, position, word]: a bit for each token that a matcher allows next, and after each draft.
        With no matcher, and after a draft that cannot be accepted, all are allowed."""
        masks = np.full((len(sequences), width, self._mask_words), -1, np.int32)
        walking = {index: matcher.state for index, (matcher, _) in enumerate(sequences) if matcher}
        taken: Counter[LLMatcher] = Counter()
        for position in range(width):
            if not walking:
                break
            places = [(state, index * width + position) for index, state in walking.items()]
            fill_next_token_bitmask_par(self._maskers, places, masks.reshape(-1, self._mask_words))
            for index in list(walking) if width > 1 else ():
                matcher, drafts = sequences[index]
                state = walking.pop(index)
                assert matcher
                if state.is_error():  # On a copy nobody else would see it, and no token may pass.
                    masks[index, position] = 0
                if position >= min(len(drafts), width - 1):
                    continue
                draft = drafts[position]
                if draft in self._ends or not masks[index, position, draft // 32] >> draft % 32 & 1:
                    continue
                if matcher.rewinds:
                    taken[state] += 1
                elif not position:
                    state = state.deep_copy()
                if state.consume_token(draft) and not state.is_stopped():
                    walking[index] = state
        for state, count in taken.items():
            state.rollback(count)
        return masks

    def _compile(self, constraint: Constraint) -> LLMatcher:
        kind, text = constraint.kind, constraint.text
        if isinstance(self._tokenizer, str):
            raise RequestError(f"this model cannot give structured output: {self._tokenizer}")
        try:
            if kind in ("json_schema", "json_object"):
                schema = text if kind == "json_schema" else '{"type": "object"}'
                grammar = LLMatcher.grammar_from_json_schema(schema, JSON_STYLE)
            else:
                grammar = grammar_from(kind, text)  # type: ignore[arg-type]
            limits = LLParserLimits(verbose_errors=False)
            state = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        except Exception as error:  # Whatever a user's text does to a parser, it fails this request alone.
            raise RequestError(f"the {kind} is not valid: {str(error)[:1000]}") from error
        state.compute_bitmask()  # The first mask is by far the slowest, and here it delays no step.
        if state.is_error():
            raise RequestError(f"the {kind} is not valid: {state.get_error()[:1000]}")
        return state


def mask_of(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    return mask_without((), vocab_size) ^ mask_without(tokens, vocab_size)


def mask_without(tokens: Iterable[int], vocab_size: int) -> np.ndarray:
    allowed = np.ones(32 * _count_words(vocab_size), np.bool_)
    allowed[list(tokens)] = allowed[vocab_size:] = False
    return np.packbits(allowed, bitorder="little").view(np.int32)


def narrow(mask: np.ndarray, other: np.ndarray) -> None:
    """Keeps what both allow, unless that is nothing."""
    if (both := mask & other).any():
        mask[:] = both


def _count_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def _start_compilers() -> ThreadPoolExecutor:
    """All at once, because the size of a new thread's stack is a setting of the whole process."""
    compilers = ThreadPoolExecutor(COMPILERS, "grammar")
    started = threading.Barrier(COMPILERS + 1)
    usual = threading.stack_size(COMPILER_STACK_BYTES)
    for _ in range(COMPILERS):
        compilers.submit(started.wait)
    threading.stack_size(usual)
    started.wait()
    return compilers


def _tokenizer(checkpoint: Checkpoint) -> LLTokenizer | str:
    """The tokenizer as llguidance needs it, or why there is none."""
    if checkpoint.tokenizer is None or not checkpoint.eos_token_ids:
        return "it needs a tokenizer.json and an end-of-sequence token"
    try:
        return LLTokenizer(
            checkpoint.tokenizer.to_str(), checkpoint.config.vocab_size, sorted(checkpoint.eos_token_ids)
        )
    except ValueError as error:
        return f"llguidance cannot read its tokenizer ({error})"
