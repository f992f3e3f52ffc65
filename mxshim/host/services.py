"""What Python may offer a running kernel, in a call through `Plan.invoke`."""


class Services:
    """Each method gives the address of memory that outlasts the kernel's use of it.

    None leaves the request to C, which serves CPU workspace and refuses the rest. An exception
    unwinds the kernel, and comes out of the call.
    """

    __slots__ = ()

    def alloc_cpu(self, size: int) -> int | None:
        return None

    def alloc_sparse(
        self, output: int, num_indices: int, num_indptr: int
    ) -> tuple[int, int, int] | None:
        """Give the addresses of an output's data, indices and indptr."""
        return None
