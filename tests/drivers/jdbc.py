"""Programs that use Debian's pgjdbc."""

import functools

from harness.process import run, scratch

JAR = "/usr/share/java/postgresql.jar"


@functools.cache
def java(sources):
    """Compiles a folder, with javac as its linter. Returns the command, less the class's name."""
    classes = scratch("classes")
    options = ["-Xlint:all,-path", "-Werror", "-cp", JAR, "-d", classes]
    run(["javac", *options, *sources.glob("*.java")])
    return ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{JAR}:{classes}"]
