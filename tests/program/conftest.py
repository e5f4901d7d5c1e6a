from support.fake_machine import machine as machine
from support.places import anywhere as anywhere
from support.places import chip as chip
