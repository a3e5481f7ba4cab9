import pytest

from candelabra.comm.messages import Fingerprint
from candelabra.errors import CandelabraError
from candelabra.runtime.ranks.weight_pin import WeightPin

HERE, THERE = Fingerprint("bytes", "here", "monday"), Fingerprint("bytes", "there", "tuesday")


def test_each_machine_may_have_its_own_copy_and_a_rank_may_move():
    pin = WeightPin()
    pin.check([HERE, THERE])
    pin.check([HERE, Fingerprint("bytes", "new", "friday")])
    with pytest.raises(CandelabraError, match="rank 1: the weight files on there have changed"):
        pin.check([HERE, Fingerprint("bytes", "there", "friday")])
    with pytest.raises(CandelabraError, match="rank 0: the weight files on newer have changed"):
        pin.check([Fingerprint("others", "newer", "monday")] * 2)


def test_machines_with_different_weights_never_serve_together():
    with pytest.raises(CandelabraError, match="rank 1 on there has other weights than rank 0 on here"):
        WeightPin().check([HERE, Fingerprint("others", "there", "monday")])
