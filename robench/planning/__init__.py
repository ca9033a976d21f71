"""From a suite to what one agent faces: scales, levels, sensors and motors, and the facts that they rest on."""
