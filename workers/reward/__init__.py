"""The processes that grade responses, and the pool through which the driver uses them."""
