from importlib.metadata import version

import pytest
from assert_suite._cli import main


@pytest.mark.parametrize("argv", [[], ["nonsense"], ["demo", "--nonsense"], ["doctor", "now"]])
def test_bad_arguments_get_the_usage(argv, capsys):
    with pytest.raises(SystemExit) as caught:
        main(argv)
    assert caught.value.code == 2
    assert "usage: assert-suite" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out.strip() == version("assert-suite")
