"""What each check of a run's settings finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Misfit:
    """Settings that cannot do what they say in this run."""

    keys: tuple[str, ...]  # whose values are at fault
    problem: str
    fix: str = ""
    is_harmless: bool = False  # they have nothing to do, and the result is still what they say
    depends_on_length: bool = True

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}".rstrip()
