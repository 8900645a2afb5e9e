"""Other people's programs, taken through record, optimize and a second run.

Each module has `fetch`, which puts the program's models into a folder, and `load`, which starts the program
on such a folder and returns its work as a function of sentences. They run in the program's environment.
"""
