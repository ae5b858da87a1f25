from cct_jax._support.wording import counted


def test_only_one_of_a_thing_is_singular():
    said = [counted(count, "training run") for count in (0, 1, 1001)]
    assert said == ["0 training runs", "1 training run", "1,001 training runs"]
