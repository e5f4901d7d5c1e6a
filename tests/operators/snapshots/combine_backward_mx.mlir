module {
  aie.device(npu2_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @command_768_128(memref<768xi8>, memref<32xi32>) attributes {link_with = "command_42ce41045e79.o"}
    func.func private @combine_backward_mx(memref<8192xi8>, memref<768xi8>, memref<32xi32>, memref<8192xi8>, memref<4096xi8>, memref<4096xi8>) attributes {link_with = "combine_backward_mx_49baec7577e4.o"}
    func.func private @combine_backward_mx_scales(memref<4096xi8>, memref<4096xi8>) attributes {link_with = "combine_backward_mx_49baec7577e4.o"}
    aie.objectfifo @in0_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<8192xi8>>
    aie.objectfifo @in1_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<768xi8>>
    aie.objectfifo @out0_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<8192xi8>>
    aie.objectfifo @out1_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<4096xi8>>
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<32xi32>
    %buffer_scales_0_2 = aie.buffer(%tile_0_2) {sym_name = "scales_0_2"} : memref<4096xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c16 = arith.constant 16 : index
      %c32 = arith.constant 32 : index
      %c17 = arith.constant 17 : index
      %c18 = arith.constant 18 : index
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @in1_0(Consume, 1) : memref<768xi8>
        func.call @command_768_128(%1, %buffer_command_0_2) : (memref<768xi8>, memref<32xi32>) -> ()
        aie.objectfifo.release @in1_0(Consume, 1)
        %2 = memref.load %buffer_command_0_2[%c16] : memref<32xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          scf.for %5 = %c0 to %c32 step %c1 {
            %6 = aie.objectfifo.acquire @in0_0(Consume, 1) : memref<8192xi8>
            %7 = aie.objectfifo.acquire @in1_0(Consume, 1) : memref<768xi8>
            %8 = aie.objectfifo.acquire @out0_0(Produce, 1) : memref<8192xi8>
            %9 = aie.objectfifo.acquire @out1_0(Produce, 1) : memref<4096xi8>
            func.call @combine_backward_mx(%6, %7, %buffer_command_0_2, %8, %9, %buffer_scales_0_2) : (memref<8192xi8>, memref<768xi8>, memref<32xi32>, memref<8192xi8>, memref<4096xi8>, memref<4096xi8>) -> ()
            aie.objectfifo.release @in0_0(Consume, 1)
            aie.objectfifo.release @in1_0(Consume, 1)
            aie.objectfifo.release @out0_0(Produce, 1)
            aie.objectfifo.release @out1_0(Produce, 1)
          }
          %10 = aie.objectfifo.acquire @out1_0(Produce, 1) : memref<4096xi8>
          func.call @combine_backward_mx_scales(%buffer_scales_0_2, %10) : (memref<4096xi8>, memref<4096xi8>) -> ()
          aie.objectfifo.release @out1_0(Produce, 1)
        }
        %11 = memref.load %buffer_command_0_2[%c17] : memref<32xi32>
        %12 = arith.index_cast %11 : i32 to index
        scf.for %13 = %c0 to %12 step %c1 {
          %14 = memref.load %buffer_command_0_2[%c18] : memref<32xi32>
          %15 = arith.index_cast %14 : i32 to index
          scf.for %16 = %c0 to %15 step %c1 {
            %17 = aie.objectfifo.acquire @in0_0(Consume, 1) : memref<8192xi8>
            %18 = aie.objectfifo.acquire @in1_0(Consume, 1) : memref<768xi8>
            %19 = aie.objectfifo.acquire @out0_0(Produce, 1) : memref<8192xi8>
            %20 = aie.objectfifo.acquire @out1_0(Produce, 1) : memref<4096xi8>
            func.call @combine_backward_mx(%17, %18, %buffer_command_0_2, %19, %20, %buffer_scales_0_2) : (memref<8192xi8>, memref<768xi8>, memref<32xi32>, memref<8192xi8>, memref<4096xi8>, memref<4096xi8>) -> ()
            aie.objectfifo.release @in0_0(Consume, 1)
            aie.objectfifo.release @in1_0(Consume, 1)
            aie.objectfifo.release @out0_0(Produce, 1)
            aie.objectfifo.release @out1_0(Produce, 1)
          }
          %21 = aie.objectfifo.acquire @out1_0(Produce, 1) : memref<4096xi8>
          func.call @combine_backward_mx_scales(%buffer_scales_0_2, %21) : (memref<4096xi8>, memref<4096xi8>) -> ()
          aie.objectfifo.release @out1_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 4096 : i32}
    aie.runtime_sequence(%arg0: memref<768xi8>, %arg1: memref<89088xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 768][0, 0, 0, 1]) {id = 0 : i64, metadata = @in1_0} : memref<768xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 35840][1, 1, 1, 32768][0, 0, 0, 1]) {id = 4 : i64, metadata = @out0_0, issue_token = true} : memref<89088xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 32768][1, 1, 1, 3072][0, 0, 0, 1]) {id = 1 : i64, metadata = @in1_0} : memref<89088xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 8 : i64, metadata = @in0_0} : memref<89088xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 68608][1, 1, 1, 16384][0, 0, 0, 1]) {id = 12 : i64, metadata = @out1_0, issue_token = true} : memref<89088xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 84992][1, 1, 1, 512][0, 0, 0, 1]) {id = 13 : i64, metadata = @out1_0, issue_token = true} : memref<89088xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 85504][1, 1, 1, 3584][0, 0, 0, 1]) {id = 14 : i64, metadata = @out1_0, issue_token = true} : memref<89088xi8>
      aiex.npu.dma_wait {symbol = @out1_0}
      aiex.npu.dma_wait {symbol = @out1_0}
      aiex.npu.dma_wait {symbol = @out0_0}
      aiex.npu.dma_wait {symbol = @out1_0}
    }
  }
}
