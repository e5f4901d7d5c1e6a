module {
  aie.device(npu1_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_1 = aie.tile(0, 1)
    %tile_0_2 = aie.tile(0, 2)
    %tile_0_3 = aie.tile(0, 3)
    func.func private @step(memref<4096xi8>, memref<64xi8>, memref<2048xi8>, memref<64xi8>) attributes {link_with = "example_35702a99a9bf.o"}
    aie.objectfifo @in0_0(%tile_0_0, {%tile_0_1}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<8192xi8>>
    aie.objectfifo @in0_0_0(%tile_0_1, {%tile_0_2}, 2 : i32) : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @in0_0_1(%tile_0_1, {%tile_0_3}, 2 : i32) : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @in1_0(%tile_0_0, {%tile_0_1}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @in1_0_0(%tile_0_1, {%tile_0_2}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @in1_0_1(%tile_0_1, {%tile_0_3}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @out0_0(%tile_0_1, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<4096xi8>>
    aie.objectfifo @out0_0_0(%tile_0_2, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @out0_0_1(%tile_0_3, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @out1_0(%tile_0_1, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<128xi8>>
    aie.objectfifo @out1_0_0(%tile_0_2, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo @out1_0_1(%tile_0_3, {%tile_0_1}, 2 : i32) : !aie.objectfifo<memref<64xi8>>
    aie.objectfifo.link [@in0_0] -> [@in0_0_0, @in0_0_1]([] [0, 4096])
    aie.objectfifo.link [@in1_0] -> [@in1_0_0, @in1_0_1]([] [0, 64])
    aie.objectfifo.link [@out0_0_0, @out0_0_1] -> [@out0_0]([0, 2048] [])
    aie.objectfifo.link [@out1_0_0, @out1_0_1] -> [@out1_0]([0, 64] [])
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @in0_0_0(Consume, 1) : memref<4096xi8>
        %2 = aie.objectfifo.acquire @in1_0_0(Consume, 1) : memref<64xi8>
        %3 = aie.objectfifo.acquire @out0_0_0(Produce, 1) : memref<2048xi8>
        %4 = aie.objectfifo.acquire @out1_0_0(Produce, 1) : memref<64xi8>
        func.call @step(%1, %2, %3, %4) : (memref<4096xi8>, memref<64xi8>, memref<2048xi8>, memref<64xi8>) -> ()
        aie.objectfifo.release @in0_0_0(Consume, 1)
        aie.objectfifo.release @in1_0_0(Consume, 1)
        aie.objectfifo.release @out0_0_0(Produce, 1)
        aie.objectfifo.release @out1_0_0(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.core(%tile_0_3) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @in0_0_1(Consume, 1) : memref<4096xi8>
        %2 = aie.objectfifo.acquire @in1_0_1(Consume, 1) : memref<64xi8>
        %3 = aie.objectfifo.acquire @out0_0_1(Produce, 1) : memref<2048xi8>
        %4 = aie.objectfifo.acquire @out1_0_1(Produce, 1) : memref<64xi8>
        func.call @step(%1, %2, %3, %4) : (memref<4096xi8>, memref<64xi8>, memref<2048xi8>, memref<64xi8>) -> ()
        aie.objectfifo.release @in0_0_1(Consume, 1)
        aie.objectfifo.release @in1_0_1(Consume, 1)
        aie.objectfifo.release @out0_0_1(Produce, 1)
        aie.objectfifo.release @out1_0_1(Produce, 1)
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<40960xi8>, %arg1: memref<640xi8>, %arg2: memref<20480xi8>, %arg3: memref<640xi8>) {
      aiex.npu.dma_memcpy_nd(%arg3[0, 0, 0, 0][1, 1, 1, 640][0, 0, 0, 1]) {id = 0 : i64, metadata = @out1_0, issue_token = true} : memref<640xi8>
      aiex.npu.dma_memcpy_nd(%arg2[0, 0, 0, 0][1, 1, 1, 20480][0, 0, 0, 1]) {id = 4 : i64, metadata = @out0_0, issue_token = true} : memref<20480xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 640][0, 0, 0, 1]) {id = 8 : i64, metadata = @in1_0} : memref<640xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 40960][0, 0, 0, 1]) {id = 12 : i64, metadata = @in0_0} : memref<40960xi8>
      aiex.npu.dma_wait {symbol = @out1_0}
      aiex.npu.dma_wait {symbol = @out0_0}
    }
  }
}
