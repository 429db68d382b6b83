import pytest

from tests.toy_data import write_recipe


@pytest.fixture
def recipe_path(working_directory, disable_plotting, shorten_timings):
    schedule = {"steps": 2, "batch_size": 2, "validations": 1}
    return write_recipe(working_directory, "segmentation", schedule=schedule)
