from langchain_community.utilities import SQLDatabase


def open_database(engine):
    return SQLDatabase(engine)
