"""Pages that are held, shared and moved together."""

from strata_core.kv.allocator import PageAllocator, Pages


class Block:
    """A row of a page table, or a saved recurrent state. Its `allocator` says whether it is on the device or in RAM."""

    __slots__ = "allocator", "pages", "users"

    def __init__(self, allocator: PageAllocator, pages: Pages) -> None:
        self.allocator, self.pages, self.users = allocator, pages, 1

    def share(self) -> "Block":
        self.users += 1
        return self

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.allocator.release(self.pages)

    def move(self, allocator: PageAllocator, pages: Pages) -> None:
        """Gives back its pages for these, to which the caller has copied them."""
        self.allocator.release(self.pages)
        self.allocator, self.pages = allocator, pages
