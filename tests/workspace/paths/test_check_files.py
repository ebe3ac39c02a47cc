from fleetd.workspace.paths.check_files import check_files


def test_what_the_check_names_and_new_configuration_count_but_a_new_test_does_not():
    old = ["src/app.py", "tests/test_old.py", "bin/verify"]
    new = ["tests/test_new.py", "tests/conftest.py", "pytest.py"]
    named = check_files(old + new, "./bin/verify && python -m pytest", new)
    assert named == ["tests/test_old.py", "bin/verify", "tests/conftest.py", "pytest.py"]
