class Stock:
    """Look up an item, and order what is missing. Each public method is a tool."""

    def reset(self, item: str, have: int, want: int) -> str:
        self.item, self.have, self.want = item, have, want
        self.orders: list[tuple[str, int]] = []
        return (
            f"First check the stock of {item}. When you know it, "
            f"order the difference between {want} and the stock."
        )

    def get_stock(self, item: str) -> str:
        """Count an item.

        Args:
            item: Its name.
        """
        if item != self.item:
            raise ValueError(f"unknown item {item}")
        return f"{self.have} in stock"

    def order(self, item: str, quantity: int) -> str:
        """Order an item.

        Args:
            item: Its name.
            quantity: How many.
        """
        self.orders.append((item, quantity))
        return "ordered"

    def get_reward(self) -> float:
        return float(self.orders == [(self.item, self.want - self.have)])
