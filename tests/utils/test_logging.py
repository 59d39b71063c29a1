import logging

import pytest

from rlseg.utils.logging import log_to_console, log_to_file

logger = logging.getLogger("rlseg.test")


def test_errors_go_to_stderr_and_other_messages_to_stdout(capsys):
    with log_to_console():
        logger.info("100% of\ntwo lines")
        logger.warning("warning")
        logger.error("error")
    assert capsys.readouterr() == ("100% of\ntwo lines\nwarning\n", "error\n")


def test_log_file_has_earlier_messages_of_its_own_run_only(tmp_path):
    with log_to_console():
        logger.info("previous run")
    with log_to_console():
        logger.info("before é")
        with pytest.raises(ValueError, match="failure"), log_to_file(tmp_path / "log.txt"):
            logger.info("during")
            raise ValueError("failure")
        logger.info("after")
    assert (tmp_path / "log.txt").read_text("utf-8") == "before é\nduring\nError: failure\n"
