import random
import string

NAMES = """Ann Bob Carl Dan Eve Fay Gus Hal Ian Joe Kim Lee Max Ned Olga Pam Ray Sam Tim Uma Val
Walt Yves Zoe""".split()


class Badges:
    """One call, whose arguments must follow the rules in its description."""

    def reset(self, **_: object) -> str:
        first, last = random.sample(NAMES, 2)
        floor, wing = random.randint(1, 9), random.choice(string.ascii_uppercase[:6])
        self.wanted, self.printed = (f"{last}, {first}", f"{wing}{floor}"), []
        return f"Print a badge for {first} {last}, who works on floor {floor} of wing {wing}."

    def print_badge(self, name: str, place: str) -> str:
        """Print a badge.

        Args:
            name: The last name, a comma and the first name, as in "Smith, John".
            place: The wing and then the floor, as in "G0".
        """
        self.printed.append((name, place))
        return "printed"

    def get_reward(self) -> float:
        return float(self.printed == [self.wanted])
