"""The ABI versions that `build` knows, and where the SDK of each comes from."""

from typing import NamedTuple


class Abi(NamedTuple):
    number: int
    # The wheel on PyPI that holds the whole SDK, if one does.
    sdk_wheel: str | None
    header_only: bool


ABIS = {
    7: Abi(number=7, sdk_wheel="1.7.0.post2", header_only=True),
    10: Abi(number=10, sdk_wheel=None, header_only=False),
    11: Abi(number=11, sdk_wheel="1.9.1", header_only=False),
}
NEWEST = ABIS[11]
