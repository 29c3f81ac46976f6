import asyncio

import pytest

from covey.backends.replicas import AFFINITY_SLACK, BalancedPlacement, Replica, ReplicaRouter


class Router(ReplicaRouter):
    failure_type = ConnectionError

    def __init__(self, *loads):
        self.replicas, self.failures = [Replica(load=load) for load in loads], []

    async def _healthy(self):
        return self.replicas

    def _on_failure(self, replica, error, attempts):
        self.failures.append((self.replicas.index(replica), attempts))

    def served_by(self, affinity, errors=()):
        errors = list(errors)

        async def request(replica):
            if errors:
                raise errors.pop()
            return self.replicas.index(replica)

        return asyncio.run(self.route(request, affinity))


@pytest.mark.parametrize(("extra", "expected"), [(AFFINITY_SLACK - 1, 1), (AFFINITY_SLACK + 1, 0)])
def test_affinity_holds_until_its_replica_is_much_busier(extra, expected):
    assert Router(0, extra).served_by(affinity=1) == expected


def test_a_failed_request_goes_to_a_replica_that_it_has_not_tried():
    router = Router(0, 0, 50)
    assert router.served_by(0, [ConnectionError(), ConnectionError()]) == 2
    assert router.failures == [(0, 1), (1, 2)]
    assert [replica.load for replica in router.replicas] == [0, 0, 50]


def test_an_error_of_the_request_is_not_retried():
    router = Router(0, 0)
    with pytest.raises(ValueError):
        router.served_by(0, [ValueError()])
    assert not router.failures


def test_keys_that_arrive_together_are_placed_costliest_first_and_stay():
    first, second = replicas = [Replica(), Replica()]
    placement = BalancedPlacement()

    async def place(among, **costs):
        return await asyncio.gather(*(placement.place(among, *pair) for pair in costs.items()))

    assert asyncio.run(place(replicas, a=2, b=5, c=3)) == [second, first, second]
    assert asyncio.run(place(replicas, a=9)) == [second]
    assert asyncio.run(place([first], a=1)) == [first]
