"""How a model marks its reasoning."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from kvbaton.core.sampling import Constraint
from kvbaton.text.scanner import Scan, Scanner, Sink
from kvbaton.text.tools import THINK, THINK_END

if TYPE_CHECKING:
    from kvbaton.text.output_grammar import GrammarWriter
    from kvbaton.text.output_parser import OutputParser

Thinking = Literal["no", "maybe", "begun"]
"""Whether an output starts with reasoning. "begun": the prompt has opened it."""


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning stands between two tags, before the answer. A subclass may frame the whole output."""

    start: str
    end: str
    markers: tuple[str, ...] = ()
    """Those of its own that a tokenizer may have as single tokens."""
    sign: str = ""
    """What else a template must have, where the tags alone do not tell."""
    lead: str = ""
    """What the model writes before its reasoning, and before its answer."""
    efforts: tuple[str, ...] = ()
    """The levels that the model knows, if its template takes any word for one."""
    restart: str = ""
    """With this, a model would reason again after its budget has ended that."""

    def is_in(self, template: str) -> bool:
        return self.sign in template and (self.start in template or self.end in template)

    def state(self, prompt_end: str, begun: str) -> Thinking:
        """`begun` is the text of a message that the output continues."""
        if prompt_end.endswith(self.start) or begun.rfind(self.start) > begun.rfind(self.end):
            return "begun"
        return "no" if begun or prompt_end.endswith(self.end) else "maybe"

    def closing(self, prompt: str, *, has_tools: bool) -> str:
        """What to add to a prompt so that the model does not reason, where its template has no switch."""
        return f"\n{self.end}\n\n" if prompt.rstrip().endswith(self.start) else ""

    def opens(self, scanner: Scanner, thinking: Thinking) -> Scan[bool]:
        if thinking == "no":
            return False
        return bool((yield from scanner.next(self.start))) or thinking == "begun"

    def skip(self, scanner: Scanner, thinking: Thinking, progress: Sink) -> Scan[None]:
        """Reads up to the answer's first character. `progress` is told of the reasoning as it comes."""
        progress((yield from scanner.accept(self.lead)))
        if (yield from self.opens(scanner, thinking)):
            yield from scanner.until([self.end], progress)
            yield from scanner.skip("\n")
        else:
            scanner.put_back(len(scanner.taken))

    def read(self, parser: "OutputParser") -> Scan[None]:
        """Takes a whole output apart."""
        return parser.read_tagged_output()

    def grammar(self, rules: "GrammarWriter", content: Constraint | None) -> str:
        """Of a whole output."""
        answer = rules.answer(content)
        if rules.form.thinking == "no":
            return answer
        lead = rules.literal(self.lead)
        gap = lead or rules.literal("\n\n")
        thought = f"{rules.text_up_to([self.end])} {gap}?"
        if rules.form.thinking == "maybe":
            thought = f"({lead and f'{lead}?'} {rules.literal(self.start)} {thought})?"
        return f"{thought} ({answer})"


THINK_TAGS = ReasoningFormat(THINK, THINK_END)
