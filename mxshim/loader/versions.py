"""How the ABI versions differ. In C, only host/invoke.cc knows."""

from typing import NamedTuple


class Abi(NamedTuple):
    number: int
    # What MXNet passed to `initialize`, in the order to try.
    mxnet_versions: tuple[int, ...]
    absent_exports: frozenset[str]
    creator_sees_inputs: bool
    # The wheel on PyPI that holds the whole SDK, if one does.
    sdk_wheel: str | None
    header_only: bool

    @property
    def destroys_states(self) -> bool:
        return "_opCallDestroyOpState" not in self.absent_exports


ABIS = {
    7: Abi(
        number=7,
        mxnet_versions=(10700,),
        absent_exports=frozenset({"_opCallDestroyOpState", "_msgSize", "_msgGet"}),
        creator_sees_inputs=False,
        sdk_wheel="1.7.0.post2",
        header_only=True,
    ),
    10: Abi(
        number=10,
        mxnet_versions=(10800,),
        absent_exports=frozenset({"_opCallDestroyOpState"}),
        creator_sees_inputs=True,
        sdk_wheel=None,
        header_only=False,
    ),
    11: Abi(
        number=11,
        mxnet_versions=(20000, 10901),
        absent_exports=frozenset(),
        creator_sees_inputs=True,
        sdk_wheel="1.9.1",
        header_only=False,
    ),
}
NEWEST = ABIS[11]
KNOWN = "7 (MXNet 1.7), 10 (1.8) and 11 (1.9 and 2.0)"
