import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

from cxrflow.imaging.quiet import quiet


def complain(text):
    warnings.warn(text, stacklevel=1)
    logging.getLogger("pydicom").warning(text)


def test_only_the_decoding_thread_is_silenced_and_only_meanwhile(recwarn, caplog):
    with ThreadPoolExecutor(1) as other:
        other.submit(complain, "before").result()
        with quiet():
            complain("inside")
            other.submit(complain, "beside").result()
    complain("after")
    assert [str(warning.message) for warning in recwarn] == ["before", "beside", "after"]
    assert caplog.messages == ["before", "beside", "after"]


def test_warnings_turned_into_errors_do_not_break_decoding(recwarn):
    with quiet():
        pass
    warnings.simplefilter("error")
    with quiet():
        complain("inside")
    assert not recwarn.list
