"""A small ext4 disk in a file, on which a test can cut the power."""

import os
import shutil
import subprocess


def _run(*command):
    subprocess.run(command, check=True, timeout=60, capture_output=True)


class Disk:
    """`with Disk(folder) as disk:` mounts it at `disk.path`. It needs root."""

    def __init__(self, folder):
        self.path = folder / "disk"
        self._image = folder / "disk.image"

    def __enter__(self):
        self.path.mkdir()
        self._image.touch()
        os.truncate(self._image, 64 << 20)
        _run("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", self._image)
        self._mount()
        return self

    def __exit__(self, *_):
        _run("umount", "--lazy", self.path)

    def _mount(self):
        # Without ext4's own rescue of files that are renamed unsynced, which other file systems lack.
        _run("mount", "-o", "loop,noauto_da_alloc,commit=600", self._image, self.path)

    def cut_power(self, names_survive):
        """Loses everything that has not reached the disk. End the processes that use it first.

        Args:
            names_survive: Whether the journal was committed just before, so that unsynced files are there, but empty.
        """
        if names_survive:
            with (self.path / ".journal").open("w") as file:
                file.write("Syncing any file commits the journal.")
                file.flush()
                os.fsync(file.fileno())
        as_it_was = shutil.copyfile(self._image, self._image.with_suffix(".cut"))
        _run("umount", self.path)
        as_it_was.replace(self._image)
        self._mount()
