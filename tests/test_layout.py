import xai_torch as xt


def test_every_public_name_loads_and_is_documented():
    assert all(getattr(xt, name).__doc__ for name in xt.__all__)
    assert not hasattr(xt, "Batcher")
