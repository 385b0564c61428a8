"""Installing the simulated GPU, and the script that starts it."""

import threading
import time

import pytest
from helpers.simulated import run_script
from simulated_gpu.install import made_once


def test_an_interrupted_installation_is_begun_again(tmp_path):
    def interrupted(draft):
        (draft / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made_once(tmp_path / "wheels", interrupted)
    made_once(tmp_path / "wheels", lambda draft: (draft / "whole").touch())

    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left - {"wheels.lock"} == {"wheels", "wheels/whole"}


def test_of_two_that_install_at_once_only_one_does_it(tmp_path):
    drafts = []

    def install(draft):
        drafts.append(draft)
        time.sleep(0.2)

    arguments = (tmp_path / "wheels", install)
    threads = [threading.Thread(target=made_once, args=arguments) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(drafts) == 1


@pytest.mark.parametrize("gpus", ["train", "0"])
def test_the_script_wants_the_number_of_gpus_first(gpus):
    result = run_script(gpus, "quickstart")
    assert result.returncode != 0
    assert "The first argument is the number of GPUs" in result.stderr
