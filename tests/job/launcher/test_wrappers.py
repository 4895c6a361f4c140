"""A wrapper around the script's main function does not hide the line that failed."""

import jobs
import pytest
from jobs import Job, line_of

WRAPPERS = """
import sys, traceback
def exiting(main):
    def wrapped():
        try: main()
        except Exception: sys.exit(3)
    return wrapped
def raising(main):
    def wrapped():
        try: main()
        except Exception as error: raise RuntimeError("the task failed") from error
    return wrapped
"""


@pytest.mark.parametrize(
    ("decorator", "variables", "code"),
    [
        ("hydra.main(version_base=None)", {}, 1),
        ("hydra.main(version_base=None)", {"HYDRA_FULL_ERROR": "0"}, 1),
        ("wrappers.exiting", {}, 3),
        ("wrappers.raising", {}, 1),
    ],
)
def test_the_report_names_the_users_line(tmp_path, decorator, variables, code):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "wrappers.py").write_text(WRAPPERS)
    script = f"""
        sys.path.append(os.path.abspath("site-packages"))
        import {decorator.partition(".")[0]}
        @{decorator}
        def main(config=None):
            run = om.Run()
            run.save("ckpt", {{"config": config}})
            if run.rank == 1: raise ValueError("boom")
            run.barrier()
        main()
    """
    jobs.write(tmp_path, script)

    def preload():  # once for both ranks
        return "hydra" in decorator and __import__("hydra")

    with Job(tmp_path, "run", "-n", 2, "train.py", env=variables, before=preload) as job:
        assert job.wait().code == code
    assert f"onemesh: rank 1 failed at {line_of(tmp_path, 'boom')}" in job.err
    assert job.err.count("ValueError: boom") == (2 if variables else 1)
