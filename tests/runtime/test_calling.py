import pickle
import threading

from covey.runtime.plugins import Parameters

OFFERED = {"answer": 1, "scale": 2, "other": 3}


def test_a_function_gets_the_values_that_it_names():
    parameters = Parameters.of(lambda answer, *other, scale=1, missing: None)
    assert parameters.required == ("answer", "missing")
    assert parameters.select(OFFERED) == {"answer": 1, "scale": 2}


def test_kwargs_gets_every_value():
    parameters = Parameters.of(lambda answer, **kwargs: None)
    assert parameters.names == ("answer",)
    assert parameters.select(OFFERED) == OFFERED


def test_parameters_pickle_whatever_their_defaults_are():
    lock = threading.Lock()
    parameters = Parameters.of(lambda answer, lock=lock: None)
    assert pickle.loads(pickle.dumps(parameters)) == parameters
