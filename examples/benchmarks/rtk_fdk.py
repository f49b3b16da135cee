"""RTK's FDK, for peers.py: `python rtk_fdk.py SCAN LIKE OUTPUT`. Prints the best time in seconds, start-up left out."""

import sys
import time

import itk
from itk import RTK

scan_directory, grid_path, output_path = sys.argv[1:]
geometry = RTK.read_geometry(f"{scan_directory}/geometry.xml")
image_type = itk.Image[itk.F, 3]
seconds = []
for _ in range(3):
    projections = itk.imread(f"{scan_directory}/projections.mha", itk.F)
    volume = itk.imread(grid_path, itk.F)
    volume.FillBuffer(0)
    fdk = RTK.FDKConeBeamReconstructionFilter[image_type].New()
    fdk.SetInput(0, volume)
    fdk.SetInput(1, projections)
    fdk.SetGeometry(geometry)
    start_time = time.perf_counter()
    fdk.Update()
    seconds.append(time.perf_counter() - start_time)
itk.imwrite(fdk.GetOutput(), output_path)
print(min(seconds))
